"""The attention blocks that follow the encoder's lower levels."""

import math
from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo_core.networks.norms import in_pieces, moments_of, scale_and_shift

HEADS = 4

Moments = dict[nn.Module, Tensor]  # a block's mean and mean square, for each channel


class EfficientAttention(nn.Module):
    """3D multi-head efficient attention (Eq. 3): its cost is linear in the number of voxels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(math.gcd(32, channels), channels)
        self.qkv = nn.Conv3d(channels, 3 * channels, 1)
        self.out = nn.Conv3d(channels, channels, 1)

    def forward(self, x: Tensor, moments: Moments | None = None) -> Tensor:
        """x + softmax(Q) (softmax(K)ᵀ V), for (batch, channels, X, Y, Z), which it may overwrite.

        The norm and the projections are linear, so they act on the small matrices where they can,
        and not on every voxel.
        """
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)  # so that the chunks are views of it
        channels, chunks = x.shape[1], in_pieces(x)
        with torch.autocast(x.device.type, enabled=False):
            scale, shift = self.get_norm_affine(chunks, moments)
            weight = self.qkv.weight.flatten(1)
            to_query, to_key, to_value = (weight * scale[:, None]).chunk(3, 1)
            query_bias, _, value_bias = F.linear(shift, weight, self.qkv.bias)[:, None].chunk(3, 2)
            context = compute_context(to_key, chunks) @ to_value.mT + value_bias
            # All heads share one product, of which each keeps its own d x d block.
            head = torch.arange(channels, device=x.device) * HEADS // channels
            context = context * (head[:, None] == head) / math.sqrt(channels)
            projected = context @ self.out.weight.flatten(1).T

        def attend_chunk(chunk: Tensor) -> Tensor:
            query = torch.baddbmm(query_bias.mT, to_query, chunk.mT).unflatten(1, (HEADS, -1))
            bias = cast(Tensor, self.out.bias)
            return torch.baddbmm(bias, query.softmax(2).flatten(1, 2).mT, projected)

        if len(chunks) == 1:
            return x + attend_chunk(chunks[0]).unflatten(1, x.shape[2:]).movedim(-1, 1)
        for chunk in chunks:
            chunk += attend_chunk(chunk)
        return x

    def get_norm_affine(
        self, chunks: Sequence[Tensor], moments: Moments | None
    ) -> tuple[Tensor, Tensor]:
        """Return the group norm as a (batch, channels) scale and shift.

        Volumes that share `moments` all take the statistics of the first.
        """
        moments = {} if moments is None else moments
        if self not in moments:
            moments[self] = moments_of(chunks, self.norm.num_groups)
        return scale_and_shift(self.norm, moments[self])


def compute_context(to_key: Tensor, chunks: Sequence[Tensor]) -> Tensor:
    """Return softmax(K)ᵀ x over all voxels, from (batch, voxels, channels) chunks of x."""
    maxima, totals, sums = [], [], []
    for chunk in map(Tensor.float, chunks):
        keys = to_key @ chunk.mT
        maxima.append(keys.detach().amax(2, keepdim=True))
        weights = keys.sub_(maxima[-1]).exp_()
        totals.append(weights.sum(2, keepdim=True))
        sums.append(weights @ chunk)
    chunk_weights = torch.stack(maxima).softmax(0)
    return (chunk_weights * torch.stack(sums)).sum(0) / (chunk_weights * torch.stack(totals)).sum(0)


class WindowAttention(EfficientAttention):
    """Table 3's "DA": dot-product attention inside cubic windows, which may be shifted."""

    def __init__(self, channels: int, shift: int, side: int = 6) -> None:
        super().__init__(channels)
        self.shift, self.side = shift, side

    def forward(self, x: Tensor, moments: Moments | None = None) -> Tensor:
        scale, shift = self.get_norm_affine([x.flatten(2).mT], moments)
        return x + self.attend((x.movedim((0, 1), (3, 4)) * scale + shift).movedim((3, 4), (0, 1)))

    def attend(self, x: Tensor) -> Tensor:
        """Apply windowed attention to (batch, channels, X, Y, Z)."""
        side, shift, qkv = self.side, self.shift, self.qkv(x).movedim(1, -1)
        batch, *shape, _ = qkv.shape
        padding = [0, 0, *(p for n in reversed(shape) for p in (shift, -(n + shift) % side))]
        counts = [math.ceil((n + shift) / side) for n in shape]

        def partition_windows(volume: Tensor) -> Tensor:
            split = [batch, *(n for count in counts for n in (count, side)), -1]
            blocks = F.pad(volume, padding).reshape(split).permute(0, 1, 3, 5, 2, 4, 6, 7)
            return blocks.flatten(0, 3).flatten(1, 3)

        is_unpadded = partition_windows(torch.ones_like(qkv[..., :1]))[:, None, None, :, 0] > 0
        query, key, value = (
            partition_windows(qkv).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        )
        mixed = F.scaled_dot_product_attention(query, key, value, is_unpadded).transpose(1, 2)
        blocks = mixed.reshape(batch, *counts, side, side, side, -1).permute(0, 1, 4, 2, 5, 3, 6, 7)
        volume = blocks.reshape(batch, *(count * side for count in counts), -1)
        return self.out(volume[:, *(slice(shift, shift + n) for n in shape)].movedim(-1, 1))
