"""The region-of-interest search."""

import torch

from zoo_core.networks.tiling import Tiling
from zoo_diffbts.roi_search import predict_in_rois


def test_a_box_grows_to_contain_what_the_first_pass_missed():
    image, seen = torch.zeros(4, 160, 100, 100), []
    image[:3, 10:120, 20:24, 20:24] = image[:3, 140:144, 90:94, 90:94] = 1
    image[3, 10:14, 20:24, 20:24] = image[3, 140:144, 90:94, 90:94] = 1

    def refine(batch):
        seen.append(batch[0, 0].numel())
        return batch[:, :3]

    result = predict_in_rois(
        refine, image, Tiling(), 8, predict_first_pass=lambda batch: batch[:, [3, 3, 3]]
    )
    assert torch.equal(result, image[:3])
    assert max(seen) < image[0].numel() / 2
