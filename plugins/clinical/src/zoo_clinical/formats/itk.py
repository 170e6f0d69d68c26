"""Read formats with a text header (MetaImage and NRRD) through SimpleITK."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from zoo_clinical.formats.images import LPS_TO_RAS, LazyVoxels, convert_read_errors, make_image
from zoo_core.cases.readers import Reader
from zoo_core.errors import CaseError

_MAX_HEADER_BYTES = 1 << 20


class ItkReader(Reader):
    """The base class of readers that use one of ITK's ImageIO classes."""

    format_name: str
    image_io: str  # explicit, because ITK only detects lower-case extensions
    data_file_field: bytes  # a regex for the header field that names a detached data file
    orientation_field: bytes  # a regex for the header field that defines the anatomical axes

    def read(self, path: Path) -> nib.Nifti1Image:
        """Return the lazily loaded image at `path`, or raise a CaseError."""
        return self.read_with_metadata(path)[0]

    def get_files(self, path: Path) -> Sequence[Path]:
        """Return `path`, followed by its detached data file if the header names one."""
        with suppress(CaseError):
            name = self._read_field(path, self.data_file_field)
            if name and name.upper() != "LOCAL":
                return [path, path.parent / name]
        return [path]

    def read_with_metadata(self, path: Path) -> tuple[nib.Nifti1Image, dict[str, str]]:
        """Return the image at `path`, with any components on a fourth axis, and its metadata."""
        import SimpleITK as sitk

        has_orientation = self._read_field(path, self.orientation_field) is not None
        for data_path in self.get_files(path)[1:]:
            if not data_path.is_file():
                raise CaseError(
                    f"{path} is only a header, and its voxels are not in one file {data_path.name} "
                    "beside it. Copy that too, or save the image as a single file."
                )
        reader = sitk.ImageFileReader()
        reader.SetImageIO(self.image_io)
        reader.SetFileName(str(path))
        with convert_read_errors(path, self.format_name):
            reader.ReadImageInformation()
            sample = sitk.Image([1, 1], reader.GetPixelID())
        size, component_count = reader.GetSize(), reader.GetNumberOfComponents()

        def load_voxels() -> np.ndarray:
            with convert_read_errors(path, self.format_name):
                array = sitk.GetArrayFromImage(reader.Execute()).T
            return np.moveaxis(array, 0, -1) if array.ndim > len(size) else array

        shape = (*size, component_count) if component_count > 1 else size
        voxels = LazyVoxels(shape, sitk.GetArrayViewFromImage(sample).dtype, load_voxels)
        metadata = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}
        return make_image(voxels, _get_affine(reader), has_orientation=has_orientation), metadata

    def _read_field(self, path: Path, name_pattern: bytes) -> str | None:
        with convert_read_errors(path, self.format_name), path.open("rb") as file:
            header = file.read(_MAX_HEADER_BYTES)
        match = re.search(rb"(?im)^(?:%b)[ \t]*[:=][ \t]*(.*?)\s*$" % name_pattern, header)
        return match[1].decode(errors="surrogateescape") if match else None


class MetaImageReader(ItkReader):
    """The reader for .mha and .mhd files."""

    format_name, image_io = "MetaImage", "MetaImageIO"
    data_file_field, orientation_field = b"ElementDataFile", b"TransformMatrix|Orientation|Rotation"


def _get_affine(reader: Any) -> np.ndarray:
    """Return the 4x4 RAS affine of the first three axes of a SimpleITK ImageFileReader."""
    ndim = reader.GetDimension()
    spatial = slice(min(ndim, 3))
    axes = np.reshape(reader.GetDirection(), (ndim, ndim)) * reader.GetSpacing()
    affine = np.eye(4)
    affine[spatial, spatial] = axes[spatial, spatial]
    affine[spatial, 3] = reader.GetOrigin()[spatial]
    return LPS_TO_RAS @ affine
