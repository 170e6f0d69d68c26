"""Read a .hdr and .img pair, which is either two-file NIfTI or Analyze 7.5."""

import re
from collections.abc import Sequence
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.arrayproxy import ArrayProxy
from nibabel.openers import ImageOpener

from zoo_clinical.formats.images import LazyVoxels, convert_read_errors, make_image
from zoo_core.cases.readers import Reader
from zoo_core.errors import CaseError

_FORMAT_NAME = "Analyze or NIfTI"
# The first class that matches is used. SPM's Analyze adds a scale factor to plain Analyze.
_HEADER_CLASSES = (nib.nifti2.Nifti2PairHeader, nib.nifti1.Nifti1PairHeader, nib.Spm2AnalyzeHeader)
_GEOMETRY_FIELD_PREFIXES = ("qform", "sform", "quatern", "qoffset", "srow", "xyzt")


class AnalyzeReader(Reader):
    """The reader for .hdr files."""

    def get_files(self, path: Path) -> Sequence[Path]:
        """Return the header `path` and the path of its .img file."""
        stem = re.sub(r"(?i)\.hdr(\.gz)?$", "", path.name)
        candidates = [path.with_name(stem + suffix) for suffix in (".img", ".img.gz", ".IMG")]
        return [path, next(filter(Path.is_file, candidates), candidates[0])]

    def read(self, path: Path) -> nib.Nifti1Image:
        """Return the lazily loaded image of the header `path`, or raise a CaseError."""
        data_path = self.get_files(path)[1]
        with convert_read_errors(path, _FORMAT_NAME):
            with ImageOpener(str(path)) as file:
                block = file.read(nib.Nifti2Header.sizeof_hdr)
            # nibabel's loader is avoided because it silently replaces a voxel size of zero.
            header_class = next(cls for cls in _HEADER_CLASSES if cls.may_contain_header(block))
            header = header_class(block[: header_class.sizeof_hdr], check=False)
            proxy = ArrayProxy(str(data_path), header, mmap=False)
        if not data_path.is_file():
            raise CaseError(f"{path} is only a header. Copy {data_path.name} beside it.")

        def load_voxels() -> np.ndarray:
            with convert_read_errors(data_path, _FORMAT_NAME):
                return np.asarray(proxy)

        voxels = LazyVoxels(proxy.shape, proxy.dtype, load_voxels)
        # Programs disagree on the direction of Analyze's first axis.
        image = make_image(voxels, np.diag([*header["pixdim"][1:4], 1]), has_orientation=False)
        if isinstance(header, nib.Nifti1Header):
            for field in header:
                if field.startswith(_GEOMETRY_FIELD_PREFIXES):
                    image.header[field] = header[field]
            image.header["pixdim"][0] = header["pixdim"][0]
        return image
