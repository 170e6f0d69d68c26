"""Detect where the field of view cuts through the brain, which leaves a large planar face.

The face is found in the voxels, because it can be oblique or be padded with background.
"""

from collections.abc import Iterator

import numpy as np

from zoo.preprocessing.morphology import binary_dilation, binary_erosion
from zoo_core.images.geometry import compute_bounding_box

SEED_COUNT = 16  # surface points at which a plane is fitted
POINT_COUNT = 10_000  # The surface is subsampled to about this size.
FACE_THICKNESS_MM = 1.5
CONTACT_MM = 3  # A mask that ends this close to a cut may continue beyond it.
# An intact brain can be as flat as an ellipsoid that has lost this depth and one slice.
MAX_NATURAL_CUT_MM = 4.5
# A face with this fraction of the brain's largest parallel cross-section is always a cut.
MAX_NATURAL_FACE_FRACTION = 0.6


def is_mask_truncated(mask: np.ndarray, brain: np.ndarray, slice_mm: float = 1) -> bool:
    """Return True if `mask` reaches a plane that cuts off `brain`.

    Args:
        mask: Boolean (X, Y, Z) array at 1 mm, such as a tumour.
        brain: Boolean brain mask on the same grid.
        slice_mm: The slice thickness as acquired. Thick slices flatten an intact brain too.
    """
    volume_mm3 = np.count_nonzero(brain)
    for area_mm2, height_mm in _iter_faces(mask, brain):
        # Both formulas hold for an ellipsoid.
        largest_section_mm2 = 1.5 * volume_mm3 / height_mm
        natural_fraction = 4 * (MAX_NATURAL_CUT_MM + slice_mm) / height_mm
        if area_mm2 > min(natural_fraction, MAX_NATURAL_FACE_FRACTION) * largest_section_mm2:
            return True
    return False


def _iter_faces(mask: np.ndarray, brain: np.ndarray) -> Iterator[tuple[float, float]]:
    """For tangent planes of `brain` near `mask`, yield the contact area and the brain's height."""
    if not mask.any():
        return
    surface = brain & ~binary_erosion(brain)
    box = compute_bounding_box(mask, margin=CONTACT_MM)
    seeds = np.argwhere(binary_dilation(mask[box], CONTACT_MM) & surface[box])
    if not len(seeds):
        return
    seeds = seeds[np.linspace(0, len(seeds) - 1, SEED_COUNT).astype(int)]
    indices = np.flatnonzero(surface)
    stride = max(len(indices) // POINT_COUNT, 1)
    points = np.stack(np.unravel_index(indices[::stride], brain.shape)).astype(np.float32)
    radius_mm = max(0.1 * max(brain.shape), 5)
    for seed in seeds + np.array([axis.start for axis in box], np.float32):
        normal = _fit_outward_normal(points, seed, radius_mm)
        heights = np.sort(normal @ points)
        top = heights[int(0.999 * (len(heights) - 1))]  # A few stray voxels are ignored.
        if normal @ seed >= top - CONTACT_MM:
            # An oblique plane has fewer surface voxels than square millimetres.
            mm2_per_point = stride / np.abs(normal).max()
            point_count = np.count_nonzero(heights > top - FACE_THICKNESS_MM)
            yield point_count * mm2_per_point, top - heights[0] + 1


def _fit_outward_normal(points: np.ndarray, seed: np.ndarray, radius_mm: float) -> np.ndarray:
    """Return the normal of a plane fitted to (3, N) `points` near `seed`, then to its inliers."""
    normal = np.array([0, 0, 1], np.float32)
    inliers = points[:, np.linalg.norm(points - seed[:, None], axis=0) < radius_mm]
    for _ in range(3):
        if inliers.shape[1] < 4:
            break
        normal = np.linalg.eigh(np.cov(inliers)).eigenvectors[:, 0].astype(np.float32)
        inliers = points[:, np.abs(normal @ points - normal @ inliers.mean(axis=1)) < 1]
    return normal if normal @ (seed - points.mean(axis=1)) >= 0 else -normal
