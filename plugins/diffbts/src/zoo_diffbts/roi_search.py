"""Run a sampling chain only in the regions of interest that a cheaper first pass finds."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from zoo_core.networks.tiling import Box, Tiling, arrange, tiled, widen

CANDIDATE_THRESHOLD = 0.01  # low, because the first pass needs a high recall
ROI_MARGIN_MM = 8
MIN_ROI_SIZE_MM = 48  # Less context causes false positives in hyperintense tissue.
SCOUT_OVERLAP = 0.0  # the window overlap of the first pass


def predict_in_rois(
    predict: Callable[[Tensor], Tensor],
    image: Tensor,
    tiling: Tiling,
    multiple: int,
    predict_first_pass: Callable[[Tensor], Tensor] | None,
) -> Tensor:
    """Return (regions, X, Y, Z) probabilities: `predict` in each candidate box, zero elsewhere.

    The cheaper `predict_first_pass` finds the candidates in the whole image. A box grows while the
    predicted mask touches one of its faces. `predict` covers the whole image if `tiling.fast` is
    False, or if `predict_first_pass` is None or returns non-finite values.
    """
    if not (tiling.fast and predict_first_pass):
        return tiled(predict, image, tiling, multiple)

    first_tiling = tiling.model_copy(update={"overlap": SCOUT_OVERLAP})
    first_pass = tiled(predict_first_pass, image, first_tiling, multiple)
    if not first_pass.isfinite().all():
        return tiled(predict, image, tiling, multiple)
    shape = image.shape[1:]
    min_size = tiling.window or MIN_ROI_SIZE_MM
    candidates = [
        widen(box, ROI_MARGIN_MM, shape)
        for box in find_component_boxes(first_pass.amax(0) > CANDIDATE_THRESHOLD)
    ]
    finished_boxes: list[Box] = []
    box_probabilities = []
    while pending_boxes := [
        box for box in arrange(candidates, shape, multiple, min_size) if box not in finished_boxes
    ]:
        for box in pending_boxes:
            finished_boxes.append(box)
            box_probabilities.append(tiled(predict, image[:, *box], tiling, multiple))
            if (extended := extend_box(box, box_probabilities[-1].amax(0) > 0.5, shape)) != box:
                candidates.append(extended)
    result = image.new_zeros(len(first_pass), *shape)  # allocated late, to lower peak memory
    for box, probabilities in zip(finished_boxes, box_probabilities, strict=True):
        result[:, *box] = probabilities
    return result


def find_component_boxes(mask: Tensor) -> list[Box]:
    """Return the bounding box of each 26-connected component of `mask`."""
    from scipy import ndimage

    return ndimage.find_objects(ndimage.label(mask.cpu().numpy(), np.ones((3, 3, 3)))[0])


def extend_box(box: Box, mask: Tensor, shape: Sequence[int]) -> Box:
    """Return `box`, extended at each face that `mask`, its content, touches."""
    touches_face = [[bool(mask.select(axis, end).any()) for end in (0, -1)] for axis in range(3)]
    return tuple(
        slice(widened.start if low else span.start, widened.stop if high else span.stop)
        for span, widened, (low, high) in zip(
            box, widen(box, 3 * ROI_MARGIN_MM, shape), touches_face, strict=True
        )
    )
