"""Skull stripping of one sequence with the shipped U-Net."""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from zoo_core.images.placed import Placed
from zoo_core.scans.preparers import BrainExtraction

if TYPE_CHECKING:
    from zoo_clinical.preprocessing.network import BrainNet
    from zoo_core.scans.normalisation import Preprocessing

WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"
VOXEL_MM = 2.5


class NetworkExtraction(BrainExtraction):
    """Predicts the brain probability on an isotropic grid of `VOXEL_MM`."""

    def __call__(self, head: Placed) -> Placed:
        network, preprocessing = _load_network()
        downsampled = head.downsample(VOXEL_MM)
        image, scanned = np.zeros_like(downsampled.values), downsampled.values > 0
        values = preprocessing.normalise_values(downsampled.values[scanned])
        if values is None:
            return Placed(image, downsampled.affine)
        image[scanned] = values
        return Placed(network.predict_probability(image), downsampled.affine)


@cache
def _load_network() -> tuple[BrainNet, Preprocessing]:
    """Load the network on the CPU, so that the brain mask does not depend on the device."""
    import torch

    from zoo_clinical.preprocessing.network import BrainNet
    from zoo_core.checkpoints.sources import fetch
    from zoo_core.checkpoints.weights import unpack
    from zoo_core.networks.hardware import tune

    checkpoint = fetch(WEIGHTS_DIRECTORY)
    network = unpack(checkpoint).eval()
    assert isinstance(network, BrainNet) and checkpoint.config.network
    tune(network, torch.device("cpu"))
    return network, checkpoint.config.network.preprocessing
