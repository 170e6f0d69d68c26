"""Read FreeSurfer's .mgz and .mgh files."""

from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.arrayproxy import ArrayProxy
from nibabel.freesurfer import mghformat
from nibabel.openers import ImageOpener

from zoo_clinical.formats.images import LazyVoxels, convert_read_errors, make_image
from zoo_core.cases.readers import Reader


class MghReader(Reader):
    """The reader for .mgz and .mgh files."""

    def read(self, path: Path) -> nib.Nifti1Image:
        """Return the lazily loaded image at `path`, or raise a CaseError."""
        with convert_read_errors(path, "MGH"):
            # nibabel's loader would decompress the whole file, of any size, to reach its footer.
            with ImageOpener(str(path)) as file:
                block = file.read(mghformat.header_dtype.itemsize)
            header = mghformat.MGHHeader(block)
            has_orientation = np.frombuffer(block, mghformat.header_dtype)["goodRASFlag"][0] > 0
            shape, dtype = tuple(map(int, header.get_data_shape())), header.get_data_dtype()
            proxy = ArrayProxy(str(path), (shape, dtype, header.get_data_offset()), mmap=False)

        def load_voxels() -> np.ndarray:
            with convert_read_errors(path, "MGH"):
                return np.asarray(proxy)

        voxels = LazyVoxels(shape, dtype, load_voxels)
        return make_image(voxels, header.get_affine(), has_orientation=has_orientation)
