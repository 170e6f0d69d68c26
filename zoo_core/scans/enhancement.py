"""Measure contrast enhancement by comparing two T1-weighted images of one head.

Enhancing vessels are small and bright, so both images are high-pass filtered. That also removes
differences in bias field, and most of those in tissue contrast.
"""

import numpy as np

from zoo_core.images.placed import Placed
from zoo_core.scans.preparers import Registration, View

# Of `compare_enhancement`. Real pairs give about 2, and two scans in one state rarely over 0.4.
MIN_ENHANCEMENT_SCORE = 0.75
BLOCK_COUNT = 55_000  # Gives 3 mm blocks in an adult brain.
SURFACE_BLOCKS = 2  # are ignored, since fat that skull stripping has missed is as bright as vessels
VESSEL_PERCENTILE = 99.9
NOISE_EXCESS = 1.5  # the excess that noise and misregistration alone can give


def apply_high_pass(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Subtract from (..., X, Y, Z) `values` their mean over the 3×3×3 neighbours in `mask`."""
    sums, counts = values * mask, mask.astype(np.float32)
    for axis in (-3, -2, -1):
        sums = sums + np.roll(sums, 1, axis) + np.roll(sums, -1, axis)
        counts = counts + np.roll(counts, 1, axis) + np.roll(counts, -1, axis)
    return values - sums / np.maximum(counts, 1e-6)


def measure_excess_enhancement(
    baseline: np.ndarray, image: np.ndarray, brain: np.ndarray, interior: np.ndarray
) -> float:
    """Return how much brighter the vessels are in `image` than in `baseline`.

    Args:
        baseline: (X, Y, Z) T1-weighted intensities in blocks of about 3 mm.
        image: Another such image, registered to `baseline`. Its intensity scale may differ.
        brain: Boolean brain mask.
        interior: The brain without its outer `SURFACE_BLOCKS`. It must not be empty.

    Returns:
        The excess, in units of half the 10th-to-90th percentile range of the filtered tissue. It is
        about 6 for a real T1ce against its T1, and about 1 for two scans in the same state.
    """
    filtered = apply_high_pass(np.stack([baseline, image]), brain)[:, interior]
    low, median, high = np.percentile(filtered, (10, 50, 90), axis=1, keepdims=True)
    before, after = 2 * (filtered - median) / np.maximum(high - low, np.finfo(np.float32).tiny)
    return float(np.percentile(after - np.maximum(before, 0), VESSEL_PERCENTILE))


def compare_enhancement(first: View, second: View, register: Registration) -> float:
    """Register two T1-weighted images, which may have any grids, and compare their enhancement.

    Returns:
        At least `MIN_ENHANCEMENT_SCORE` if only `second` enhances, and at most its negative if only
        `first` does. A score in between shows no difference.
    """
    from scipy.ndimage import binary_erosion

    brain_mm3 = first.brain.values.sum() * first.brain.spacing.prod()
    block_mm = max(round(float(brain_mm3 / BLOCK_COUNT) ** (1 / 3)), 1)
    # Both images are interpolated at half the block size and then averaged, for a similar blur.
    affine = first.image.get_isotropic_affine(block_mm / 2)
    grid = Placed.from_points(first.brain.get_points_mm(), affine, block_mm)
    moved = second.image.apply_transform(np.linalg.inv(register(first, second)))
    first_values, second_values = first.image.resample_to(grid), moved.resample_to(grid)
    scanned = (first.brain.resample_to(grid) > 0.5) & (first_values > 0) & (second_values > 0)
    first_blocks, second_blocks, brain_fraction = (
        Placed(array, grid.affine).downsample(block_mm).values
        for array in (first_values, second_values, scanned)
    )
    brain = brain_fraction > 0.9
    interior = binary_erosion(brain, iterations=SURFACE_BLOCKS)
    if not interior.any():
        return 0.0
    gain = measure_excess_enhancement(first_blocks, second_blocks, brain, interior)
    loss = measure_excess_enhancement(second_blocks, first_blocks, brain, interior)
    # If both enhance, differences in resolution make both excesses large, so the score is relative.
    return (gain - loss) / max(min(gain, loss), NOISE_EXCESS)
