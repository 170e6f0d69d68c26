"""A 3D array together with its affine."""

from dataclasses import dataclass

import nibabel as nib
import numpy as np
from numpy.typing import ArrayLike

from zoo_core.images.geometry import (
    Box,
    SpatialGrid,
    from_ras,
    get_ras_grid,
    make_translation,
    to_ras,
)
from zoo_core.images.resampling import resample


@dataclass(frozen=True, eq=False)
class Placed:
    """An (X, Y, Z) array, and the 4×4 affine from its voxel indices to world coordinates in mm."""

    values: np.ndarray
    affine: np.ndarray

    @classmethod
    def from_grid(cls, values: np.ndarray, grid: SpatialGrid) -> Placed:
        """Return `values`, which has the shape and affine of `grid`, in RAS axis order."""
        return cls(to_ras(values, grid.affine), get_ras_grid(grid)[1])

    @classmethod
    def from_points(cls, points: np.ndarray, affine: np.ndarray, margin_mm: float) -> Placed:
        """Return an all-False bounding box of (N, 3) `points` in mm, on the grid of `affine`."""
        indices = nib.affines.apply_affine(np.linalg.inv(affine), points)
        margin = margin_mm / nib.affines.voxel_sizes(affine)
        start, end = np.floor(indices.min(0) - margin), np.ceil(indices.max(0) + margin)
        shape = (end - start + 1).astype(int)
        return cls(np.broadcast_to(False, shape), affine @ make_translation(start))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def spacing(self) -> np.ndarray:
        """The voxel size along each axis, in mm."""
        return nib.affines.voxel_sizes(self.affine)

    def get_isotropic_affine(self, spacing_mm: float) -> np.ndarray:
        """Return the affine with the same origin and axes, and voxels of `spacing_mm`."""
        return self.affine @ np.diag([*(spacing_mm / self.spacing), 1])

    def apply_transform(self, transform: ArrayLike) -> Placed:
        """Move the image by a 4×4 `transform` of world coordinates. Only the affine changes."""
        return Placed(self.values, np.asarray(transform) @ self.affine)

    def crop(self, box: Box) -> Placed:
        """Return the voxels in `box`, at the same world coordinates."""
        return Placed(self.values[box], self.affine @ make_translation(axis.start for axis in box))

    def get_points_mm(self) -> np.ndarray:
        """Return the (N, 3) world coordinates of the voxels whose value exceeds 0.5."""
        return nib.affines.apply_affine(self.affine, np.argwhere(self.values > 0.5))

    def resample_to(self, grid: SpatialGrid) -> np.ndarray:
        """Return the values on `grid`: linear for floats, else nearest neighbour; 0 outside."""
        # In RAS order the two grids are often parallel, which allows separable interpolation.
        shape, affine = get_ras_grid(grid)
        values = resample(self.values, np.linalg.inv(self.affine) @ affine, shape)
        return from_ras(values, grid.affine)

    def downsample(self, spacing_mm: float) -> Placed:
        """Return the float32 image at an isotropic `spacing_mm`, by area averaging."""
        values, strides = self.values.astype(np.float32, copy=False), spacing_mm / self.spacing
        origin = []
        for input_size, stride in zip(self.shape, strides, strict=True):
            size = max(round(input_size / stride), 1)
            centres = (input_size - 1) / 2 + stride * (np.arange(size) - (size - 1) / 2)
            distances = np.abs(centres[:, None] - np.arange(input_size))
            weights = ((max(stride, 1) + 1) / 2 - distances).clip(0, 1).astype(np.float32)
            # tensordot contracts the first axis and appends the result as the last one.
            values = np.tensordot(values, weights / weights.sum(1, keepdims=True), (0, 1))
            origin.append(centres[0])
        return Placed(values, self.affine @ nib.affines.from_matvec(np.diag(strides), origin))
