"""Models as plain `nn.Module`s, for use in other PyTorch pipelines."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo_core.checkpoints.checkpoint import Checkpoint
from zoo_core.checkpoints.weights import unpack
from zoo_core.errors import ZooError
from zoo_core.inference.aggregators import aggregator_named
from zoo_core.interfaces import Aggregator, Segmenter
from zoo_core.networks.tiling import round_up
from zoo_core.scans.normalisation import Preprocessing


class SegmenterModule(nn.Module):
    """One segmenter. `preprocessing` is the normalisation that the caller must apply."""

    def __init__(self, segmenter: Segmenter, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.segmenter, self.preprocessing = segmenter, preprocessing

    def forward(self, images: Tensor) -> Tensor:
        """Map (batch, sequences, X, Y, Z) images to (batch, regions, X, Y, Z) probabilities."""
        if not torch.compiler.is_compiling():
            images = images.as_subclass(Tensor)  # MONAI's MetaTensor lacks some operations.
        x, y, z = images.shape[2:]
        padding = []
        for size in (z, y, x):
            padding += [0, round_up(size, self.segmenter.multiple) - size]
        # Return a copy, because callers such as MONAI's inferer modify the output in place.
        return self.segmenter.dense(F.pad(images, padding))[:, :, :x, :y, :z].clone()


class EnsembleModule(nn.Module):
    """The members of an ensemble, which share one `preprocessing`, and its aggregator."""

    def __init__(
        self, members: Sequence[SegmenterModule | EnsembleModule], aggregator: Aggregator
    ) -> None:
        super().__init__()
        self.members, self.aggregator = nn.ModuleList(members), aggregator
        self.preprocessing: Preprocessing = members[0].preprocessing

    def forward(self, images: Tensor) -> Tensor:
        """Map (batch, sequences, X, Y, Z) images to (batch, regions, X, Y, Z) probabilities."""
        probabilities = torch.stack([member(images) for member in self.members])
        # An aggregator expects the region axis directly after the member axis.
        return self.aggregator(probabilities.transpose(1, 2).contiguous()).transpose(0, 1)


def build_module(checkpoint: Checkpoint) -> SegmenterModule | EnsembleModule:
    """Create a CPU module in evaluation mode from `checkpoint`, without its stand-ins.

    Raises:
        ZooError: The members of an ensemble use different normalisations.
    """
    config = checkpoint.config
    if config.network:
        return SegmenterModule(unpack(checkpoint), config.network.preprocessing).eval()
    assert config.ensemble
    member_count = len(config.ensemble.members)
    members = [build_module(member) for member in checkpoint.members[:member_count]]
    if len({member.preprocessing for member in members}) > 1:
        raise ZooError(
            f"The members of {config.name} use different normalisations, so they cannot share "
            "one input tensor. Call module() on each member."
        )
    aggregator = aggregator_named(config.ensemble.aggregator, config.ensemble.options)
    return EnsembleModule(members, aggregator).eval()
