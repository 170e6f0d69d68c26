"""Helpers for all readers: lazily loaded images, and conversion of library errors."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from zoo_core.errors import CaseError
from zoo_core.images.nifti import MAX_VOXELS, by

# From the LPS coordinates of DICOM and ITK to the RAS coordinates of NIfTI. It is its own inverse.
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


@contextmanager
def convert_read_errors(source: object, format_name: str) -> Iterator[None]:
    """Convert any exception from reading `source` as `format_name` into a one-line CaseError."""
    try:
        yield
    except CaseError, MemoryError:
        raise
    except Exception as error:
        if isinstance(source, Path) and not source.exists():
            raise CaseError(f"{source} does not exist. Check the path.") from None
        cause = getattr(error, "strerror", None) or f"it is truncated, damaged or not {format_name}"
        raise CaseError(f"{source} cannot be read ({cause}). Copy or export it again.") from None


def check_mask_size(shape: Sequence[int], path: Path) -> None:
    """Raise a CaseError if the segmentation at `path` has more than MAX_VOXELS voxels."""
    if math.prod(shape) > MAX_VOXELS:
        raise CaseError(
            f"{path} has {by(shape)} voxels, over the limit of {MAX_VOXELS:,}. "
            "Save it cropped to its segments."
        )


@dataclass(frozen=True)
class LazyVoxels:
    """A nibabel array proxy, so that an image's size can be checked before `load` is called."""

    shape: tuple[int, ...]
    dtype: np.dtype
    load: Callable[[], np.ndarray]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.load(), dtype)


def make_image(
    voxels: np.ndarray | LazyVoxels, affine: np.ndarray, *, has_orientation: bool = True
) -> nib.Nifti1Image:
    """Return a NIfTI image with a new header, which has no free text from the source file.

    Args:
        voxels: The voxel values.
        affine: The 4x4 map from voxel indices to RAS millimetres.
        has_orientation: If False, only the voxel sizes of `affine` are stored, and the core warns
            that left and right are unknown.
    """
    image_class = nib.Nifti1Image if max(voxels.shape) < 2**15 else nib.Nifti2Image
    header = image_class.header_class()
    header.set_data_shape(voxels.shape)
    header.set_data_dtype(voxels.dtype)
    header.set_xyzt_units("mm")
    if has_orientation:
        header.set_sform(affine, "scanner")
    image = image_class(voxels, header.get_sform() if has_orientation else None, header)
    # Set last, because the constructor would silently replace a voxel size of zero.
    image.header["pixdim"][1:4] = nib.affines.voxel_sizes(affine)
    return image
