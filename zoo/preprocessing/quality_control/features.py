"""Intensity features of a downsampled scan. All are invariant to intensity scale and offset."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from zoo.preprocessing.morphology import compute_block_size, compute_depth, fill_enclosed
from zoo_core.scans.enhancement import apply_high_pass

MIN_BLOCK_COUNT = 2000  # With fewer foreground blocks, the features are unreliable.
PERCENTILES = (1, 5, 25, 75, 95, 99, 99.9)
SHELL_COUNT = 6  # concentric shells of equal volume
# Percentile ranges of one sequence, within which another's mean intensity is a feature.
PERCENTILE_RANGES = ((0, 2), (2, 15), (85, 98), (98, 99.7), (99.7, 100))
SINGLE_FEATURE_COUNT = 2 * (len(PERCENTILES) + SHELL_COUNT + 4)  # of each sequence by itself


@dataclass(frozen=True, eq=False)
class DownsampledScan:
    """A scan averaged in cubic blocks, of 3 mm for an adult brain.

    Attributes:
        values: (sequences, X, Y, Z) z-scored block means.
        foreground: (sequences, X, Y, Z), True where most of a block is foreground.
        depth: (X, Y, Z) distance in blocks from the brain's outer surface; 0 outside.
        block_mm: The edge of a block.
    """

    values: np.ndarray
    foreground: np.ndarray
    depth: np.ndarray
    block_mm: int

    @property
    def shared_foreground(self) -> np.ndarray:
        """(X, Y, Z): the blocks that are foreground in every sequence."""
        return np.logical_and.reduce(self.foreground)


def downsample_scan(
    volumes: Mapping[str, np.ndarray], foreground: Mapping[str, np.ndarray]
) -> DownsampledScan:
    """Average the 1 mm `volumes` in blocks, within their `foreground` masks, and z-score them."""
    size = compute_block_size(max(int(np.count_nonzero(mask)) for mask in foreground.values()))
    counts = np.stack([_sum_blocks(mask.astype(np.uint16), size) for mask in foreground.values()])
    means = np.stack([_sum_blocks(volume, size) for volume in volumes.values()])
    means /= np.maximum(counts, 1)
    return make_downsampled_scan(means, counts > size**3 / 2, size)


def make_downsampled_scan(means: np.ndarray, masks: np.ndarray, block_mm: int) -> DownsampledScan:
    """Return the scan of (sequences, X, Y, Z) block `means`, which are z-scored in place."""
    for channel, mask in zip(means, masks, strict=True):
        if mask.any():
            tissue = channel[mask].astype(np.float64)
            channel[:] = (channel - tissue.mean()) / (tissue.std() or 1) * mask
    depth = compute_depth(fill_enclosed(np.logical_or.reduce(masks)))
    return DownsampledScan(means, masks, depth, block_mm)


def compute_sequence_features(scan: DownsampledScan) -> tuple[np.ndarray, np.ndarray]:
    """Return the features of each of N sequences, (N, F), and of each ordered pair, (N, N, G)."""
    mask = scan.shared_foreground
    by_depth = np.argsort(scan.depth[mask], kind="stable")
    intensities = scan.values[:, mask][:, by_depth]
    # A high-pass filter keeps vessels and removes the bias field. The outer third of the brain is
    # left out, because fat that skull stripping has missed is as bright as vessels.
    high_pass = apply_high_pass(scan.values, mask)[:, mask][:, by_depth[len(by_depth) // 3 :]]
    single, pairwise = [], []
    for samples in (intensities, high_pass):
        linear = _standardise_rows(np.ascontiguousarray(samples, np.float32))
        values = np.arcsinh(linear)  # Compresses the long tail of enhancing tissue.
        shells = np.array_split(values, SHELL_COUNT, axis=1)
        single += [
            *_compute_percentiles(values, PERCENTILES),
            *(shell.mean(axis=1) for shell in shells),
            *_compute_percentiles(np.hstack(shells[:2]), (2, 99.5)),
            *_compute_percentiles(shells[-1], (2, 98)),
        ]
        correlations = _correlate_rows(values)
        pairwise += [correlations, _correlate_rows(np.hstack(shells[2:]))]
        by_intensity, count = values.argsort(axis=1), values.shape[1]
        for start, end in PERCENTILE_RANGES:
            indices = by_intensity[:, int(count * start / 100) : int(count * end / 100) + 1]
            pairwise.append(values[:, indices].mean(axis=2).T)
        # Contrast agent only adds signal, so the residual of T1ce given T1 is skewed.
        residuals = linear[None] - correlations[..., None] * linear[:, None]
        lowest, low, median, high, highest = _compute_percentiles(residuals, (0.3, 3, 50, 97, 99.7))
        for lower, upper in ((lowest, highest), (low, high)):
            pairwise.append((upper + lower - 2 * median) / (upper - lower + 1e-6))
    return np.stack(single, axis=-1), np.stack(pairwise, axis=-1)


def _compute_percentiles(array: np.ndarray, percentiles: tuple[float, ...]) -> np.ndarray:
    """Return nearest-rank percentiles of the last axis; a sort is faster than `np.percentile`."""
    ranks = np.rint(np.array(percentiles) / 100 * (array.shape[-1] - 1)).astype(int)
    return np.moveaxis(np.sort(array)[..., ranks], -1, 0)


def _standardise_rows(rows: np.ndarray) -> np.ndarray:
    """Centre each row on its median, and scale its 10th-to-90th percentile range to 2."""
    lower, median, upper = _compute_percentiles(rows, (10, 50, 90))[..., None]
    return 2 * (rows - median) / np.maximum(upper - lower, 1e-6)


def _correlate_rows(rows: np.ndarray) -> np.ndarray:
    """Return the matrix of Pearson correlations between the rows."""
    rows = rows - rows.mean(axis=1, keepdims=True)
    rows /= np.sqrt((rows**2).sum(axis=1, keepdims=True)) + 1e-12
    # einsum starts no BLAS threads, which would compete with the network's for the cores.
    return np.einsum("ik,jk->ij", rows, rows)


def _sum_blocks(array: np.ndarray, block_size: int) -> np.ndarray:
    """Sum a 3D array in cubic blocks. Incomplete blocks at the far ends are dropped."""
    for _ in range(3):
        end = len(array) // block_size * block_size
        total = array[0:end:block_size].copy(order="K")
        for offset in range(1, block_size):
            total += array[offset:end:block_size]
        array = np.moveaxis(total, 0, -1)
    return np.ascontiguousarray(array)
