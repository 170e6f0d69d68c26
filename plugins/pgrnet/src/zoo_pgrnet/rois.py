"""The templates laid out on one feature map: boxes, retention windows and WinGS-ROI maps."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from zoo_pgrnet.priors import FRAME_SIZE
from zoo_pgrnet.retention import partition_windows

Templates = tuple[tuple[float, float, float], ...]


@dataclass(frozen=True)
class RoiMaps:
    """The templates on one feature map."""

    means: Tensor  # (templates, pixels): a product with it averages over each box
    guidance: Tensor  # (templates, H, W): WinGS-ROI's G
    circles: Tensor  # (templates, H, W): whether a pixel is within the ROI's radius
    windows: Tensor  # (windows, 64): pixel numbers from 1, and 0 for padding
    window_templates: Tensor  # (windows,): the template of each window


def compute_wings_weight(distance: Tensor, side: float) -> Tensor:
    """Return WinGS-ROI's G: a Gaussian around the ROI's centre, steeper beyond its radius."""
    sigma = max(0.75 * side, 1)
    beyond = (distance - side / 2).clamp(min=0)
    return torch.exp(-(distance**2 + beyond**2) / (2 * sigma**2))


@lru_cache(maxsize=16)
@torch.inference_mode(False)  # training reuses what validation has cached
def build_rois(
    templates: Templates, shape: tuple[int, int], stride: int, device: torch.device
) -> RoiMaps:
    """Return the ROI maps for a feature map of `shape`, whose pixels are `stride` mm wide."""
    rows, columns = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
    pixel_numbers = 1 + rows * shape[1] + columns
    boxes, guidance, circles, windows = [], [], [], []
    for *position, size in templates:
        centre = [
            (p - FRAME_SIZE / 2) / stride + n / 2 for p, n in zip(position, shape, strict=True)
        ]
        side = size / stride
        half_side = max(int(side) // 2, 1)
        centre_pixel = [min(max(int(c), 0), n - 1) for c, n in zip(centre, shape, strict=True)]
        inside = pixel_numbers[*(slice(max(m - half_side, 0), m + half_side) for m in centre_pixel)]
        boxes.append(torch.isin(pixel_numbers, inside.flatten()).flatten() / inside.numel())
        windows.append(partition_windows(inside[None, ..., None])[..., 0])
        distance = torch.hypot(rows - float(centre[0]), columns - float(centre[1]))
        guidance.append(compute_wings_weight(distance, side))
        circles.append(distance <= side / 2)
    window_templates = torch.repeat_interleave(torch.tensor([len(part) for part in windows]))
    parts = (*map(torch.stack, (boxes, guidance, circles)), torch.cat(windows), window_templates)
    return RoiMaps(*(part.to(device) for part in parts))
