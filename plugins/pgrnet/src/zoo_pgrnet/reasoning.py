"""ROI reasoning: score the candidates, keep the top K, refine features in them, and select one.

Features are (slices, channels, H, W). The selection is per slice, and vectorised over slices.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo_pgrnet.config import PGRConfig
from zoo_pgrnet.retention import Retention
from zoo_pgrnet.rois import RoiMaps


class RoiDecision(NamedTuple):
    """Each slice's selected ROI."""

    roi_index: Tensor  # (slices,) template indices
    gate_value: Tensor  # (slices,) from 0 to 1; under 0.5 counts as a fallback to the whole slice
    confidences: Tensor  # (levels, slices, templates); 0 for candidates already dropped


def pool_roi_features(x: Tensor, rois: RoiMaps) -> Tensor:
    """Return the mean feature in each ROI, as (slices, templates, channels)."""
    return torch.bmm(rois.means.expand(len(x), -1, -1), x.movedim(1, -1).flatten(1, 2))


def select_top_k(scores: Tensor, active: Tensor, count: int) -> Tensor:
    """Return the (slices, templates) mask of the `count` best-scoring active candidates."""
    top = scores.masked_fill(~active, -math.inf).topk(min(count, scores.shape[1])).indices
    return torch.zeros_like(active).scatter_(1, top, True) & active


def compute_guidance_map(confidence: Tensor, active: Tensor, rois: RoiMaps) -> Tensor:
    """WinGS-ROI's M, as (slices, 1, H, W): the kept ROIs' mean G, weighted by confidence."""
    weights = confidence * active / (active.sum(1, keepdim=True) + 1e-6)
    return torch.tensordot(weights, rois.guidance, dims=1).clamp(0, 1)[:, None]


class Reasoning(nn.Module):
    """ROI scoring, guidance and retention after one level of the encoder."""

    def __init__(self, channels: int, level: int, config: PGRConfig) -> None:
        super().__init__()
        self.keep = config.keep[level]
        self.retention = self.scorer = self.strength = None
        if config.variant >= "B" and level in config.retention_levels:
            self.retention = Retention(channels, config.key_width)
        if config.variant >= "C":
            hidden = max(channels // 2, 1)
            self.scorer = nn.Sequential(
                nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, 1)
            )
        if config.variant >= "D":
            self.strength = nn.Parameter(torch.full((), 0.5))

    def forward(self, x: Tensor, active: Tensor, rois: RoiMaps) -> tuple[Tensor, Tensor, Tensor]:
        """Return the refined features, the kept candidates, and each one's confidence."""
        confidence = active / active.sum(1, keepdim=True)
        if self.scorer is not None:
            scores = self.scorer(pool_roi_features(x, rois))[..., 0].float()
            confidence = scores.masked_fill(~active, -math.inf).softmax(1)
            active = select_top_k(scores, active, self.keep)
        if self.strength is not None:
            x = x * (
                1 + self.strength.sigmoid() * compute_guidance_map(confidence, active, rois)
            ).to(x.dtype)
        if self.retention is not None:
            weights = confidence.masked_fill(~active, -math.inf).softmax(1)
            x = apply_roi_retention(x, self.retention, active, weights, rois)
        return x, active, confidence


def apply_roi_retention(
    x: Tensor, retention: Retention, active: Tensor, weights: Tensor, rois: RoiMaps
) -> Tensor:
    """ROI Win-RetNet: one call on the windows of all active ROIs, added back in place."""
    slices, channels, height, width = x.shape
    # Row 0 of each slice is a zero pixel that stands for padding.
    pixels = F.pad(x.movedim(1, -1).flatten(1, 2), [0, 0, 1, 0]).flatten(0, 1)
    slice_index, window = active[:, rois.window_templates].nonzero(as_tuple=True)
    rows = (slice_index[:, None] * (height * width + 1) + rois.windows[window]).flatten()
    tokens = pixels.index_select(0, rows).view(len(window), -1, channels)
    retained = retention(tokens) * weights[slice_index, rois.window_templates[window], None, None]
    pixels = pixels.index_add(0, rows, retained.flatten(0, 1).to(pixels.dtype))
    return pixels.view(slices, -1, channels)[:, 1:].unflatten(1, (height, width)).movedim(-1, 1)


def select_roi(confidences: list[Tensor], candidate_count: int, config: PGRConfig) -> RoiDecision:
    """Make the hierarchical top-K decision, with soft gap and entropy tests for training."""
    levels = torch.stack(confidences)
    total = (levels.detach() if config.roi_loss else levels).mean(0)
    top = total.topk(2)
    gap = top.values[:, 0] - top.values[:, 1]
    entropy = -(total * total.clamp(min=1e-9).log()).sum(1) / math.log(max(candidate_count, 2))
    passes_gap = torch.sigmoid(50 * (gap - config.least_gap))
    passes_entropy = torch.sigmoid(50 * (config.most_entropy - entropy))
    return RoiDecision(top.indices[:, 0], passes_gap * passes_entropy, levels)


def compute_roi_loss(decision: RoiDecision, tumour: Tensor, rois: RoiMaps) -> Tensor:
    """Return each level's cross-entropy to active ROI that best fits `tumour` (slices, H, W)."""
    boxes, tumour = (rois.means > 0).float(), tumour.flatten(1)
    overlaps = (tumour @ boxes.T).float() / (tumour.sum(1, keepdim=True) + boxes.sum(1))
    overlap, best = (overlaps * (decision.confidences > 0)).max(-1, keepdim=True)
    cross_entropy = -decision.confidences.gather(-1, best).clamp(min=1e-9).log()
    return (cross_entropy * (overlap > 0)).mean()


def gate_mask(mask: Tensor, gate_value: Tensor) -> Tensor:
    """Blend a (slices, 1, H, W) mask towards all ones as `gate_value` falls to 0."""
    return 1 + gate_value.view(-1, 1, 1, 1) * (mask - 1)


def compute_decoder_mask(decision: RoiDecision, rois: RoiMaps, floor: float) -> Tensor:
    """Return the (slices, 1, H, W) mask of the selected ROI, which is `floor` outside it."""
    circle = (rois.guidance * rois.circles)[decision.roi_index, None]
    return gate_mask(floor + (1 - floor) * circle, decision.gate_value)
