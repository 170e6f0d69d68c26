"""Separate one sequence's foreground from its background, and crop to the foreground."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from zoo_core.errors import CaseError
from zoo_core.images.geometry import (
    Box,
    compute_bounding_box,
    compute_voxel_volume_ml,
    get_ras_grid,
    make_translation,
    to_ras,
)
from zoo_core.images.nifti import Volume
from zoo_core.images.placed import Placed

# Far above any scanner's range, and low enough that sums of squares stay finite in float32.
MAX_INTENSITY = 1e15
# An outlier lies this many times the 1st-to-99th percentile range outside that range.
OUTLIER_FACTOR = 4.0


@dataclass(frozen=True, eq=False)
class ForegroundCrop:
    """One sequence in RAS order, cropped to the bounding box of its foreground.

    Attributes:
        values: float32 intensities, zero in the background.
        foreground: Boolean mask with the shape of `values`.
        box: Position of the crop in the uncropped grid.
        affine: Affine of the uncropped grid.
        non_finite_count: Number of NaN or infinite voxels that were set to background.
    """

    values: np.ndarray
    foreground: np.ndarray
    box: Box
    affine: np.ndarray
    non_finite_count: int

    @property
    def volume_ml(self) -> float:
        """The volume of the foreground."""
        return int(np.count_nonzero(self.foreground)) * compute_voxel_volume_ml(self.affine)

    @property
    def extent_mm(self) -> np.ndarray:
        """The size of the bounding box along each axis."""
        return self.image.spacing * self.image.shape

    @cached_property
    def image(self) -> Placed:
        """`values` with the affine of the crop."""
        return Placed(self.values, self.affine @ make_translation(axis.start for axis in self.box))

    @property
    def mask(self) -> Placed:
        """`foreground` with the affine of the crop."""
        return Placed(self.foreground, self.image.affine)

    @cached_property
    def positive_image(self) -> Placed:
        """`image` with a positive foreground, as a `Preparer` expects."""
        return Placed(shift_to_positive(self.values, self.foreground), self.image.affine)

    def pad_to(self, box: Box) -> tuple[np.ndarray, np.ndarray]:
        """Return `values` and `foreground`, zero-padded to a `box` that contains this crop."""
        if box == self.box:
            return self.values, self.foreground
        margins = [
            (inner.start - outer.start, outer.stop - inner.stop)
            for inner, outer in zip(self.box, box, strict=True)
        ]
        return np.pad(self.values, margins), np.pad(self.foreground, margins)

    def apply_mask(self, brain: Placed) -> ForegroundCrop:
        """Return the crop of the foreground inside the boolean `brain` mask. It may be empty."""
        foreground = self.foreground & brain.resample_to(self.image)
        inner_box = compute_bounding_box(foreground)
        foreground = foreground[inner_box].copy()
        values = np.where(foreground, self.values[inner_box], 0)
        clip_intensity_outliers(values, foreground)
        box = tuple(
            slice(outer.start + inner.start, outer.start + inner.stop)
            for outer, inner in zip(self.box, inner_box, strict=True)
        )
        return replace(self, values=values, foreground=foreground, box=box)


def read_foreground_crop(volume: Volume) -> ForegroundCrop:
    """Read `volume`, crop it to its foreground and clip its intensity outliers.

    Raises:
        CaseError: If the volume is constant, or its values exceed `MAX_INTENSITY`.
    """
    voxels, slope, intercept = volume.read()
    voxels = to_ras(voxels, volume.affine)
    foreground = voxels != _find_background_value(voxels, default=-intercept / slope)
    non_finite_count = 0
    if voxels.dtype.kind == "f" and not (finite := np.isfinite(voxels)).all():
        non_finite_count = int(np.count_nonzero(foreground & ~finite))
        foreground &= finite
    defect = "wholly NaN or infinite" if non_finite_count == voxels.size else "constant"
    not_a_scan = f"{volume.name} is {defect}, so it is not a scan. Check the file and its export."
    if not foreground.any():
        raise CaseError(not_a_scan)

    # Most voxels are background, so only the crop is scaled and converted.
    box = compute_bounding_box(foreground)
    cropped, foreground = voxels[box], np.ascontiguousarray(foreground[box])
    if (slope, intercept) != (1, 0):
        cropped = cropped * slope + intercept
    with np.errstate(over="ignore"):
        values = np.array(cropped, np.float32, order="C")
    np.copyto(values, 0, where=~foreground)
    if max(values.max(), -values.min()) > MAX_INTENSITY:
        raise CaseError(
            f"{volume.name} has values beyond {MAX_INTENSITY:g}. Check its type and scaling."
        )
    first_value = values[0][foreground[0]][0]
    if not ((values != first_value) & foreground).any():
        raise CaseError(not_a_scan)
    clip_intensity_outliers(values, foreground)
    return ForegroundCrop(values, foreground, box, get_ras_grid(volume)[1], non_finite_count)


def shift_to_positive(values: np.ndarray, foreground: np.ndarray) -> np.ndarray:
    """Return `values` offset so that the `foreground` is positive and the background zero."""
    darkest, brightest = _estimate_percentiles(values, foreground, (0.1, 99))
    minimum = np.float32((brightest - darkest) / 1e4 or 1)
    return np.maximum(values - np.float32(darkest), minimum) * foreground


def clip_intensity_outliers(values: np.ndarray, foreground: np.ndarray) -> None:
    """Set outliers to the 1st or 99th percentile in place, since they would skew a z-score."""
    low, high = _estimate_percentiles(values, foreground, (1, 99))
    if high > low:
        tolerance = OUTLIER_FACTOR * (high - low)
        np.copyto(values, high, where=foreground & (values > high + tolerance))
        np.copyto(values, low, where=foreground & (values < low - tolerance))


def _estimate_percentiles(
    values: np.ndarray, foreground: np.ndarray, percentiles: tuple[float, ...]
) -> np.ndarray:
    sample = values[::2, ::2, ::2][foreground[::2, ::2, ::2]]
    return np.percentile(sample, percentiles) if sample.size else np.zeros(len(percentiles))


def _find_background_value(voxels: np.ndarray, default: float) -> float:
    """Return the value that dominates the array's edges. It is not zero in a z-scored scan."""
    ends = [0, -1]
    edges = [voxels[ends][:, ends], voxels[:, ends][:, :, ends], voxels[ends][:, :, ends]]
    values, counts = np.unique(np.concatenate(edges, axis=None), return_counts=True)
    mode = values[counts.argmax()]
    return mode if counts.max() > counts.sum() / 3 and np.isfinite(mode) else default
