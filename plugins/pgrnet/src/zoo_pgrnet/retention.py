"""Retention (Eqs. 1 to 3) inside windows of 8 x 8 pixels, each read row by row."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WINDOW_SIZE = 8
HEADS = 4


def compute_decay_matrix(device: torch.device | None = None) -> Tensor:
    """Return D, as (heads, 64, 64): γ^(n − m) for earlier tokens m, and 0 for later ones."""
    gamma = 1 - 2.0 ** (-5 - torch.arange(HEADS, device=device))
    position = torch.arange(WINDOW_SIZE**2, device=device)
    return (gamma[:, None, None] ** (position[:, None] - position)).tril()


def compute_retention(query: Tensor, key: Tensor, value: Tensor, normalise: bool = True) -> Tensor:
    """Return the parallel form, (QKᵀ ⊙ D)V, on (windows, heads, 64, width)."""
    decay = compute_decay_matrix(query.device)
    if normalise:
        decay = decay / decay.sum(-1, keepdim=True).sqrt().clamp(min=1) / math.sqrt(key.shape[-1])
    scores = query @ key.mT
    scores = scores * decay.to(scores.dtype)
    retained = scores @ value
    if normalise:
        return retained / scores.abs().sum(-1, keepdim=True).clamp(min=1)
    return retained


class Retention(nn.Module):
    """Multi-head retention over windows of tokens, with a gated residual."""

    def __init__(self, channels: int, key_width: int) -> None:
        super().__init__()
        self.widths = [HEADS * key_width, HEADS * key_width, HEADS * 2 * key_width]
        self.qkv = nn.Linear(channels, sum(self.widths), bias=False)
        self.scale = nn.Parameter(torch.ones(self.widths[2]))
        self.shift = nn.Parameter(torch.zeros(self.widths[2]))
        self.out = nn.Linear(self.widths[2], channels, bias=False)
        self.gate = nn.Linear(channels, channels)

    def forward(self, tokens: Tensor) -> Tensor:
        """Map (windows, 64, channels) tokens to the same shape."""
        parts = self.qkv(tokens).split(self.widths, -1)
        query, key, value = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        retained = compute_retention(query, key, value)
        # A group norm with one group for each head, without moving the channels first.
        normed = F.layer_norm(retained, retained.shape[-2:]).transpose(1, 2).flatten(2)
        mixed = self.out(torch.addcmul(self.shift, normed, self.scale))
        return mixed + tokens * self.gate(tokens).sigmoid()


class MapRetention(Retention):
    """Retention over all of a (batch, channels, H, W) map."""

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        tokens = super().forward(partition_windows(x.movedim(1, -1)))
        rows = math.ceil(height / WINDOW_SIZE)
        grid = tokens.view(batch, rows, -1, WINDOW_SIZE, WINDOW_SIZE, channels).transpose(2, 3)
        return grid.reshape(batch, rows * WINDOW_SIZE, -1, channels)[:, :height, :width].movedim(
            -1, 1
        )


def partition_windows(x: Tensor) -> Tensor:
    """(batch, H, W, channels) -> (windows, 64, channels), padded with zeros right and below."""
    x = F.pad(x, [0, 0, 0, -x.shape[2] % WINDOW_SIZE, 0, -x.shape[1] % WINDOW_SIZE])
    grid = x.unflatten(2, (-1, WINDOW_SIZE)).unflatten(1, (-1, WINDOW_SIZE)).transpose(2, 3)
    return grid.reshape(-1, WINDOW_SIZE**2, x.shape[-1])
