"""Surface distances: both definitions of HD95 that BraTS has used, and surface Dice.

Every function takes two non-empty masks of one shape. The protocol scores empty masks.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import KDTree

from zoo.metrics.surface_elements import compute_corner_codes, compute_element_areas
from zoo_core.images.geometry import compute_bounding_box
from zoo_core.images.overlap import Mask

DISTANCE_EPSILON = 1e-9  # keeps a distance that equals a tolerance within it, despite rounding
FloatArray = NDArray[np.float64]


def compute_pooled_hd95(prediction: Mask, reference: Mask) -> float:
    """Return MedPy's HD95 in voxels: one percentile over the border voxels of both masks."""
    distances = np.hstack(compute_border_distances(prediction, reference, (1, 1, 1)))
    return float(np.percentile(distances, 95))


def compute_border_distances(
    prediction: Mask, reference: Mask, spacing: Sequence[float]
) -> list[FloatArray]:
    """Return, for each mask, the distances from its border voxels to the other mask's border."""
    box = compute_bounding_box(prediction, reference)
    first, second = (
        mask[box] & ~ndimage.binary_erosion(mask[box]) for mask in (prediction, reference)
    )
    return [_compute_distances(first, second, spacing), _compute_distances(second, first, spacing)]


class Surfaces:
    """The area-weighted surface distances of two masks, as in DeepMind's surface-distance.

    Args:
        prediction: An (X, Y, Z) mask.
        reference: A mask on the same grid.
        spacing: The voxel size in mm.
    """

    def __init__(self, prediction: Mask, reference: Mask, spacing: Sequence[float]) -> None:
        box = compute_bounding_box(prediction, reference)
        areas = compute_element_areas(np.array(spacing, np.float64))
        codes = [
            compute_corner_codes(np.ascontiguousarray(mask[box]))
            for mask in (prediction, reference)
        ]
        surfaces = [(code != 0) & (code != 255) for code in codes]
        # For each direction, the distance and the area of each surface element.
        self._directions = [
            (_compute_distances(source, target, spacing), areas[code[source]])
            for code, source, target in zip(codes, surfaces, reversed(surfaces), strict=True)
        ]

    def hd95(self) -> float:
        """Return the larger of both directions' area-weighted 95th percentiles, in mm."""
        return max(_compute_weighted_percentile(*direction) for direction in self._directions)

    def compute_surface_dice(self, tolerance_mm: float) -> float:
        """Return the fraction of both surfaces' area within `tolerance_mm` of the other surface."""
        distances, areas = np.hstack(self._directions)
        return float(areas[distances <= tolerance_mm + DISTANCE_EPSILON].sum() / areas.sum())


def _compute_weighted_percentile(distances: FloatArray, areas: FloatArray) -> float:
    """Return the 95th percentile of `distances`, weighted by `areas`."""
    order = np.argsort(distances)
    cumulative_fraction = np.cumsum(areas[order]) / areas.sum()
    return float(distances[order[np.searchsorted(cumulative_fraction, 0.95)]])


def _compute_distances(source: Mask, target: Mask, spacing: Sequence[float]) -> FloatArray:
    """Return the distance from each voxel of `source` to the nearest voxel of `target`.

    A k-d tree over a surface is much faster than a distance transform of its bounding box.
    """
    scale = np.array(spacing, np.float64)
    tree = KDTree(_find_indices(target) * scale, 32, balanced_tree=False, compact_nodes=False)
    is_off_target = ~target[source]
    distances = np.zeros(len(is_off_target))
    distances[is_off_target] = tree.query(_find_indices(source)[is_off_target] * scale)[0]
    return distances


def _find_indices(mask: Mask) -> NDArray[np.intp]:
    """Return `np.argwhere(mask)`, several times faster."""
    return np.column_stack(np.unravel_index(np.flatnonzero(mask), mask.shape))
