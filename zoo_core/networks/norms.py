"""Group normalisation as a per-channel scale and shift, from statistics summed in chunks.

The channels-last kernel of torch uses one running sum, whose rounding error grows over millions
of voxels.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from zoo_core.networks.layers import is_eager_cpu_inference

CHUNK_SIZE = 2**18  # the number of values in one chunk, chosen to fit in the CPU cache


def in_pieces(x: Tensor) -> Sequence[Tensor]:
    """Split (batch, channels, ...) into (batch, voxels, channels) chunks.

    The chunks are views if `x` is channels-last. Outside CPU inference there is only one.
    """
    voxels = x.movedim(1, -1).flatten(1, -2)
    return voxels.split(CHUNK_SIZE // x.shape[1], dim=1) if is_eager_cpu_inference(x) else (voxels,)


def moments_of(chunks: Sequence[Tensor], groups: int) -> Tensor:
    """Return the mean and the mean square of each channel's group, as (2, batch, channels).

    `chunks` is the output of `in_pieces`, and `groups` is the number of channel groups.
    """
    chunk_sums = [
        torch.stack([chunk.sum(1), (chunk * chunk).sum(1)]) for chunk in map(Tensor.float, chunks)
    ]
    voxel_count = sum(chunk.shape[1] for chunk in chunks)
    channel_moments = (torch.stack(chunk_sums).sum(0) / voxel_count).unflatten(2, (groups, -1))
    return channel_moments.mean(3, keepdim=True).expand_as(channel_moments).flatten(2)


def scale_and_shift(norm: nn.GroupNorm, moments: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (batch, channels) scale and shift that apply `norm` with the given `moments`."""
    mean, mean_square = moments
    scale = norm.weight * ((mean_square - mean.square()).clamp(min=0) + norm.eps).rsqrt()
    return scale, cast(Tensor, norm.bias) - mean * scale


class ChunkedGroupNorm(nn.GroupNorm):
    """An inference replacement for the affine `norm`, whose parameters it shares."""

    inplace = False  # True if no other layer reads the input

    def __init__(self, norm: nn.GroupNorm) -> None:
        super().__init__(norm.num_groups, norm.num_channels, norm.eps, device="meta")
        self.weight, self.bias = norm.weight, norm.bias
        self.train(norm.training)

    def forward(self, input: Tensor) -> Tensor:
        """Normalise a (batch, channels, ...) tensor."""
        scale, shift = scale_and_shift(self, moments_of(in_pieces(input), self.num_groups))
        shape = (*scale.shape, *[1] * (input.ndim - 2))
        scale, shift = scale.view(shape).to(input.dtype), shift.view(shape).to(input.dtype)
        return torch.addcmul(shift, input, scale, out=input if self.inplace else None)
