"""Laterality, from the brain's plane of symmetry rather than the scanner's origin."""

from collections.abc import Iterable
from itertools import product

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from zoo_core.images.overlap import Mask

# (a, b, c, d): the point (x, y, z) lies a·x + b·y + c·z + d mm to the patient's right of the plane.
MidlinePlane = list[float]

MIN_BILATERAL_FRACTION = 0.25  # of a lesion in each hemisphere
DOWNSAMPLED_SIZE = 48  # the approximate longest side of the downsampled mask, in voxels
PADDING = 3  # in downsampled voxels
BORDER_POINT_COUNT = 500
MAX_TILT_RADIANS = 0.7


def estimate_midline(brain: Mask, affine: np.ndarray) -> MidlinePlane:
    """Return the plane about which a brain mask is most symmetric.

    Args:
        brain: An (X, Y, Z) mask with isotropic voxels, in RAS axis order.
        affine: The 4×4 transform from its voxel indices to mm.
    """
    stride = max(max(brain.shape) // DOWNSAMPLED_SIZE, 1)
    mask = np.pad(ndimage.binary_fill_holes(brain[::stride, ::stride, ::stride]), PADDING)
    smoothed = ndimage.gaussian_filter(mask.astype(np.float32), 1)
    centroid = np.argwhere(mask).mean(axis=0) if mask.any() else np.array(mask.shape) / 2
    border = np.argwhere(np.abs(smoothed - 0.5) < 0.2)
    border = border[np.random.default_rng(0).permutation(len(border))[:BORDER_POINT_COUNT]]

    def select_most_symmetric(candidates: np.ndarray) -> np.ndarray:
        """Return the best of (n, 3) planes, each a yaw, a roll and an offset from the centroid."""
        normals = _compute_normals(candidates)
        distances = normals @ (border - centroid).T - candidates[:, 2:]
        mirrored = border.T[:, None] - 2 * distances * normals.T[..., None]
        errors = ndimage.map_coordinates(smoothed, mirrored, order=1) - smoothed[tuple(border.T)]
        # A round mask has many planes of symmetry, so prefer the least tilted.
        tilt_penalty = 0.02 * len(border) * np.square(candidates[:, :2]).sum(axis=1)
        return candidates[(np.abs(errors).sum(axis=1) + tilt_penalty).argmin()]

    angles = np.linspace(-MAX_TILT_RADIANS, MAX_TILT_RADIANS, 9)
    best = select_most_symmetric(np.array(list(product(angles, angles, [0]))))
    # Refine by local search, with shrinking steps in yaw, roll (radians) and offset (voxels).
    steps = np.array(list(product((0, -1, 1), repeat=3))) * [0.1, 0.1, 1]
    for step_scale in (1, 0.5, 0.25, 0.12):
        best = select_most_symmetric(best + step_scale * steps)
    normal = _compute_normals(best[None])[0]
    point_mm = apply_affine(affine, (centroid + best[2] * normal - PADDING) * stride)
    normal = affine[:3, :3] @ normal
    normal /= np.linalg.norm(normal)
    return [round(float(value), 4) for value in (*normal, -normal @ point_mm)]


def classify_side(points_mm: np.ndarray, plane: MidlinePlane | None) -> str:
    """Return left, right or bilateral for (n, 3) `points_mm`, or unknown without a `plane`."""
    if plane is None:
        return "unknown"
    right_fraction = np.mean(points_mm @ plane[:3] + plane[3] > 0)
    if right_fraction < MIN_BILATERAL_FRACTION:
        return "left"
    return "right" if right_fraction > 1 - MIN_BILATERAL_FRACTION else "bilateral"


def combine_sides(sides: Iterable[str]) -> str | None:
    """Return the side that all `sides` have, bilateral if they differ, or None without any."""
    distinct = set(sides)
    return "bilateral" if len(distinct) > 1 else next(iter(distinct), None)


def _compute_normals(planes: np.ndarray) -> np.ndarray:
    yaw, roll = planes[:, 0], planes[:, 1]
    return np.stack([np.cos(yaw) * np.cos(roll), np.sin(yaw) * np.cos(roll), np.sin(roll)], axis=1)
