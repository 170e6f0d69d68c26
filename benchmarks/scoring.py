"""Dice and HD95 of three regions: ours beside surface-distance and MONAI."""

import timeit
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from harness import Row, Setup
from zoo.datasets.label_conventions import infer_label_conventions
from zoo.datasets.mask_discovery import find_masks
from zoo.metrics.surface_distance import Surfaces
from zoo.outputs.mask_loading import read_regions
from zoo_core.images.overlap import compute_dice


def time_tools(
    case: str | Path, *, shift: tuple[int, ...] = (2, 1, 1), repeats: int = 3
) -> dict[str, float]:
    """Return each tool's best seconds for a real mask against a shifted copy, already in memory.

    `case` is a case's directory or its mask.
    """
    import surface_distance
    import torch
    from monai import metrics

    regions = read_regions(infer_label_conventions(find_masks(case)[:1])[0])
    references, spacing = np.array(list(regions.masks.values())), regions.spacing
    predictions = np.roll(references, shift, axis=(1, 2, 3))
    pairs = list(zip(predictions, references, strict=True))
    tensors = torch.from_numpy(predictions)[None], torch.from_numpy(references)[None]

    def score_with_zoo() -> list:
        return [(compute_dice(p, r), Surfaces(p, r, spacing).hd95()) for p, r in pairs]

    def score_with_surface_distance() -> list:
        surfaces = [surface_distance.compute_surface_distances(r, p, spacing) for p, r in pairs]
        return [
            (
                surface_distance.compute_dice_coefficient(r, p),
                surface_distance.compute_robust_hausdorff(distances, 95),
            )
            for (p, r), distances in zip(pairs, surfaces, strict=True)
        ]

    def score_with_monai() -> object:
        return metrics.compute_dice(*tensors), metrics.compute_hausdorff_distance(
            *tensors, include_background=True, percentile=95, spacing=spacing
        )

    tools: dict[str, Callable[[], object]] = {
        "zoo": score_with_zoo,
        "surface-distance": score_with_surface_distance,
        "MONAI": score_with_monai,
    }
    with warnings.catch_warnings(action="ignore"):
        np.testing.assert_allclose(score_with_zoo(), score_with_surface_distance(), atol=1e-4)
        return {
            name: min(timeit.repeat(function, number=1, repeat=repeats))
            for name, function in tools.items()
        }


def time_scoring(setup: Setup) -> Iterator[Row]:
    """Time the three tools on the smallest, median and largest tumour."""
    cases = setup.list_cases()
    for size, index in (("smallest", 0), ("median", len(cases) // 2), ("largest", -1)):
        times = time_tools(cases[index].get_files()[0].parent)
        duration = times.pop("zoo")
        note = ", ".join(f"{tool} {seconds:.2f} s" for tool, seconds in times.items())
        yield Row(f"Dice and HD95, {size} tumour", duration, min(times.values()), note)
