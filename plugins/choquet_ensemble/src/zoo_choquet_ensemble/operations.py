"""The parameter-free operations that tell the members apart, on (batch, channels, X, Y, Z).

The paper defines neither width shuffle nor related pooling, so those two are our readings.
To try another, add a function to `MERGES` or `POOLS` and name it in the config.
"""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from zoo_core.networks.layers import max_pool


def concatenate(skip: Tensor, up: Tensor) -> Tensor:
    """Concatenate the channels, as a plain U-Net does."""
    return torch.cat([skip, up], 1)


def channel_shuffle(skip: Tensor, up: Tensor) -> Tensor:
    """Interleave the channels: skip 0, up 0, skip 1, up 1, and so on."""
    pairs = torch.stack([skip.movedim(1, -1), up.movedim(1, -1)], -1)
    return pairs.flatten(-2).movedim(-1, 1)


def width_shuffle(skip: Tensor, up: Tensor) -> Tensor:
    """Swap the two maps at odd positions of the last axis, then concatenate."""
    odd = torch.arange(skip.shape[-1], device=skip.device)[:, None] % 2 == 1
    skip, up = skip.movedim(1, -1), up.movedim(1, -1)
    return torch.cat([torch.where(odd, up, skip), torch.where(odd, skip, up)], -1).movedim(-1, 1)


def related_pool(x: Tensor) -> Tensor:
    """In each 2x2x2 cell, the mean of the values weighted by their softmax."""
    maximum = max_pool(x.detach())
    weighted, total = torch.zeros_like(maximum), torch.zeros_like(maximum)
    for i, j, k in itertools.product((0, 1), repeat=3):
        corner = x[..., i::2, j::2, k::2]
        weight = (corner - maximum).exp_()
        weighted.addcmul_(weight, corner)
        total += weight
    return weighted / total


MERGES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "concatenate": concatenate,
    "channel-shuffle": channel_shuffle,
    "width-shuffle": width_shuffle,
}
POOLS: dict[str, Callable[[Tensor], Tensor]] = {"max": max_pool, "related": related_pool}
