"""Detect the parts of the brain that lie outside a field of view."""

import numpy as np

from zoo.preprocessing.morphology import (
    binary_dilation,
    binary_erosion,
    compute_block_size,
    fill_enclosed,
)

# The outlines of two sequences differ slightly, so this many surface blocks are ignored.
SURFACE_BLOCKS = 2
# Of the brain's volume. A missing cap of 10 mm just reaches it.
MIN_GAP_FRACTION = 0.002


def find_fov_gap(foreground: np.ndarray, brain: np.ndarray) -> np.ndarray | None:
    """Return the mask of the part of `brain` that one sequence's `foreground` lacks, or None."""
    brain_voxel_count = int(np.count_nonzero(brain))
    min_voxel_count = MIN_GAP_FRACTION * brain_voxel_count
    if brain_voxel_count - np.count_nonzero(foreground) < min_voxel_count:
        return None
    stride = compute_block_size(brain_voxel_count)
    subsample = (slice(None, None, stride),) * 3
    # Fluid that is stored as zero is enclosed by tissue, unlike a region that was not scanned.
    unscanned = brain[subsample] & ~fill_enclosed(foreground[subsample], min_axis_count=2)
    deep_gap = unscanned & binary_erosion(fill_enclosed(brain[subsample]), SURFACE_BLOCKS)
    if np.count_nonzero(deep_gap) * stride**3 < min_voxel_count:
        return None
    upsample = np.ix_(*(np.arange(size) // stride for size in brain.shape))
    return binary_dilation(deep_gap, 3 * SURFACE_BLOCKS)[upsample] & brain & ~foreground
