"""Open NIfTI volumes. The header is validated before any voxel is read."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip as gzip  # up to four times as fast as the standard library
from isal import isal_zlib as zlib
from nibabel.spatialimages import HeaderDataError, SpatialImage

from zoo_core.errors import CaseError

MAX_VOXELS = 300_000_000  # A whole head at 0.4 mm has about 200 million voxels.
MAX_EXTENT_MM = 1000.0
MIN_SPACING_MM, MAX_SPACING_MM = 0.1, 15.0
GRID_TOLERANCE_MM = 0.01
MAX_CHANNEL_COUNT = 5

INSTALL_READER_HINT = "To read it, install the clinical plugin: pip install ./plugins/clinical"
# Formats that need a plugin. The core lists their extensions so that it can report such files.
FORMATS = {
    **dict.fromkeys((".nrrd", ".nhdr"), "NRRD"),
    **dict.fromkeys((".mha", ".mhd"), "MetaImage"),
    **dict.fromkeys((".hdr", ".hdr.gz"), "an Analyze or NIfTI pair"),
    **dict.fromkeys((".mgz", ".mgh"), "FreeSurfer's MGH"),
}
_DICOM_MAGIC = (128, b"DICM")
# Byte offset, magic bytes and description of files that users pass in place of NIfTI.
_FILE_SIGNATURES = (
    (0, b"version https://git-lfs", "a Git LFS pointer. Run `git lfs pull` to fetch the scan"),
    (*_DICOM_MAGIC, "DICOM. Give its directory, which the clinical plugin reads, or use dcm2niix"),
    (0, b"PK\x03\x04", "a zip archive. Unpack it first"),
    (257, b"ustar", "a tar archive. Unpack it first"),
)
_NIFTI_SIGNATURES = ((344, b"n+1\0", nib.Nifti1Header), (4, b"n+2\0", nib.Nifti2Header))
_MM_PER_UNIT_CODE = {1: 1000.0, 3: 0.001}  # metres and microns
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Volume:
    """A 3D image with a validated header, whose voxels are read on demand.

    Attributes:
        name: Identifies the image in messages.
        header: NIfTI header.
        shape: Size in voxels along the three spatial axes.
        affine: 4×4 matrix from voxel indices to world coordinates in mm.
        warnings: Non-fatal defects of the header.
        read: Returns the stored voxels, slope and intercept, so that a caller can crop first.
    """

    name: str
    header: Any
    shape: tuple[int, ...]
    affine: np.ndarray
    warnings: tuple[str, ...]
    read: Callable[[], tuple[np.ndarray, float, float]]

    def read_values(self) -> np.ndarray:
        """Return the voxels with the slope and intercept applied."""
        voxels, slope, intercept = self.read()
        return voxels if (slope, intercept) == (1, 0) else voxels * slope + intercept


def open_nifti(path: Path, name: str, index: int = 0, count: int = 1) -> Volume:
    """Open volume `index` of the NIfTI file at `path`, which must hold `count` volumes.

    Raises:
        CaseError: If the file is unreadable or its header is invalid. `name` identifies it.
    """
    header = read_header(path)
    with _translate_header_errors(name):
        stored_shape, dtype = header.get_data_shape(), header.get_data_dtype()
    shape = _move_channels_last(stored_shape)
    # NIfTI is column-major, so the volumes of a channels-first file are interleaved.
    interleaved = shape != stored_shape

    def read_voxels() -> tuple[np.ndarray, float, float]:
        read_shape = stored_shape if interleaved else shape[:3]
        buffer = np.empty(math.prod(read_shape) * dtype.itemsize, np.uint8)
        with _open_stream(path) as stream:
            offset = max(header.get_data_offset(), header.single_vox_offset)
            stream.seek(offset if interleaved else offset + index * buffer.size)
            for start in range(0, buffer.size, _CHUNK_BYTES):
                chunk = buffer[start : start + _CHUNK_BYTES]
                if stream.readinto(chunk.data) < chunk.size:
                    raise EOFError
            if interleaved or index == count - 1:
                stream.read(_CHUNK_BYTES)  # gzip verifies its checksum at the end of the stream.
        slope, intercept = float(header["scl_slope"]), float(header["scl_inter"])
        if slope == 0 or not math.isfinite(slope):
            slope, intercept = 1.0, 0.0
        voxels = buffer.view(dtype).reshape(read_shape, order="F")
        if interleaved:
            voxels = np.asfortranarray(voxels[index])
        return voxels, slope, intercept if math.isfinite(intercept) else 0.0

    affine, warnings = _validate_header(header, shape, dtype, count, name)
    return Volume(name, header, tuple(shape[:3]), affine, warnings, read_voxels)


def open_image(image: SpatialImage, name: str) -> Volume:
    """Wrap any nibabel `image` in a `Volume`, with the validation of `open_nifti`."""
    is_nifti2 = isinstance(image.header, nib.Nifti2Header)
    header_class = nib.Nifti2Header if is_nifti2 else nib.Nifti1Header
    header = header_class.from_header(image.header, check=False)
    affine = image.affine
    if affine is not None and not np.allclose(affine, header.get_best_affine(), atol=1e-4):
        header.set_sform(affine, code="aligned")

    def read_voxels() -> tuple[np.ndarray, float, float]:
        with _translate_read_errors(name):
            return np.asanyarray(image.dataobj).reshape(image.shape[:3]), 1.0, 0.0

    dtype = image.dataobj.dtype  # type: ignore[attr-defined]
    affine, warnings = _validate_header(header, image.shape, dtype, 1, name)
    return Volume(name, header, image.shape[:3], affine, warnings, read_voxels)


def read_header(path: Path) -> Any:
    """Return the NIfTI header at `path` as stored; `nib.load` would repair a zero voxel size.

    Raises:
        CaseError: If the file is not NIfTI. The message names its format, if that is known.
    """
    with _open_stream(path) as stream:
        prefix = stream.read(nib.Nifti2Header.sizeof_hdr)
    for offset, magic, header_class in _NIFTI_SIGNATURES:
        if prefix.startswith(magic, offset) and len(prefix) >= header_class.sizeof_hdr:
            return header_class(prefix[: header_class.sizeof_hdr], check=False)
    if not prefix:
        raise CaseError(f"{path} is empty. Copy or download it again.")
    for offset, magic, description in _FILE_SIGNATURES:
        if prefix.startswith(magic, offset):
            raise CaseError(f"{path} is {description}.")
    for extension, format_name in FORMATS.items():
        if path.name.lower().endswith(extension):
            raise CaseError(f"{path} is {format_name}. {INSTALL_READER_HINT}.")
    raise CaseError(f"{path} is not a NIfTI image. Give a .nii or .nii.gz.")


def count_volumes(path: Path) -> int:
    """Return the number of 3D volumes in the NIfTI file at `path`."""
    with _translate_header_errors(str(path)):
        return math.prod(_move_channels_last(read_header(path).get_data_shape())[3:])


def is_dicom(path: Path) -> bool:
    """Return True if the file at `path` has the DICOM preamble, and False if it is unreadable."""
    offset, magic = _DICOM_MAGIC
    try:
        with path.open("rb") as file:
            return file.read(offset + len(magic))[offset:] == magic
    except OSError:
        return False


def by(numbers: Any) -> str:
    """Format a shape or a spacing for a message, as in "240×240×155"."""
    return "×".join(f"{round(float(number), 3):g}" for number in numbers)


def convert_header_to_mm(header: Any) -> Any:
    """Return `header`, or a copy in millimetres if it is in metres or microns.

    Many tools set the unit wrongly, so voxel sizes that are plausible as millimetres are kept.
    """
    factor = _MM_PER_UNIT_CODE.get(int(header["xyzt_units"]) % 8)
    if factor is None or MIN_SPACING_MM <= np.abs(header["pixdim"][1:4]).max() <= MAX_SPACING_MM:
        return header
    header = header.copy()
    for field in ("srow_x", "srow_y", "srow_z", "qoffset_x", "qoffset_y", "qoffset_z"):
        header[field] = header[field] * factor
    header["pixdim"][1:4] *= factor
    header.set_xyzt_units("mm")
    return header


def get_valid_qform(header: Any) -> np.ndarray | None:
    """Return the 4×4 qform in mm, or None if it is unset, non-finite or singular."""
    if not isinstance(header, nib.Nifti1Header) or not header["qform_code"]:
        return None
    try:
        qform = convert_header_to_mm(header).get_qform()
    except HeaderDataError, ValueError:
        return None
    return qform if np.isfinite(qform).all() and np.linalg.det(qform) else None


def _move_channels_last(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return (X, Y, Z, C) for a shape that is recognisably (C, X, Y, Z), else `shape`."""
    channels_first = len(shape) == 4 and shape[0] <= MAX_CHANNEL_COUNT < min(shape[1:])
    return (*shape[1:], shape[0]) if channels_first else shape


@contextmanager
def _open_stream(path: Path) -> Iterator[BufferedIOBase]:
    """Open `path` for binary reading, and decompress it if its content is gzip."""
    with _translate_read_errors(str(path)):
        if path.is_symlink() and not path.exists():
            raise CaseError(f"{path} is a broken link to {path.readlink()}. Restore its target.")
        if path.is_dir():
            raise CaseError(
                f"{path} is a directory. Give a file, or a DICOM series as DIRECTORY#NUMBER."
            )
        if not path.is_file():
            raise CaseError(f"{path} does not exist. Check the path.")
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file


@contextmanager
def _translate_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except EOFError:
        raise CaseError(f"{name} is truncated. Copy or download it again.") from None
    except (zlib.error, gzip.BadGzipFile) as error:  # type: ignore[misc]
        raise CaseError(f"{name} is corrupt ({error}). Copy or download it again.") from None
    except (OSError, ValueError, OverflowError) as error:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise CaseError(f"{name} cannot be read ({cause}). Check the file.") from None


@contextmanager
def _translate_header_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (HeaderDataError, KeyError, ValueError) as error:
        raise CaseError(f"{name} has a damaged header ({error}). Export it again.") from None


def _validate_header(
    header: Any, shape: tuple[int, ...], dtype: np.dtype, volume_count: int, name: str
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return the affine in mm and the warnings of a usable header, or raise `CaseError`."""
    with _translate_header_errors(name):
        if header["pixdim"][0] not in (-1, 1):
            header["pixdim"][0] = 1  # The standard reads an unset qfac as 1.
        header = convert_header_to_mm(header)
        affine = header.get_best_affine()
        warnings = _get_orientation_warnings(header, affine, name)
    if dtype.kind not in "biuf":
        voxel_type = "complex" if dtype.kind == "c" else "RGB or other non-numeric"
        raise CaseError(f"{name} holds {voxel_type} voxels. Export the grey magnitude image.")
    _validate_shape(shape, volume_count, name)
    _validate_affine(affine, header, shape[:3], name)
    return affine, warnings


def _get_orientation_warnings(header: Any, affine: np.ndarray, name: str) -> tuple[str, ...]:
    if not header["sform_code"] and not header["qform_code"]:
        return (f"{name} has no sform or qform, so left and right are unknown.",)
    if header["sform_code"] and header["qform_code"]:
        qform = get_valid_qform(header)
        # A qform cannot represent shear, so it differs a little from a non-orthogonal sform.
        if qform is None or not np.allclose(qform, affine, atol=0.02):
            return (f"The sform and qform of {name} disagree; the sform was used.",)
    return ()


def _validate_shape(shape: tuple[int, ...], expected_volume_count: int, name: str) -> None:
    if len(shape) < 3 or min(shape[:3]) < 2:
        raise CaseError(f"{name} is not a 3D volume: its shape is {by(shape)}. Give a whole scan.")
    if math.prod(shape[:3]) > MAX_VOXELS:
        raise CaseError(
            f"{name} has {by(shape)} voxels, over the limit of {MAX_VOXELS:,} a volume. "
            "Crop it to the head or resample it to 1 mm."
        )
    volume_count = math.prod(shape[3:])
    if volume_count != expected_volume_count:
        raise CaseError(
            f"{name} holds {volume_count} volumes ({by(shape)}), not {expected_volume_count}. Give "
            "one 3D file per sequence, or state a 4D file's order in dataset.json or with --order."
        )


def _validate_affine(affine: np.ndarray, header: Any, shape: tuple[int, ...], name: str) -> None:
    remedy = "Repair the header or export the scan again."
    if not np.isfinite(affine).all():
        raise CaseError(f"{name} has a non-finite affine. {remedy}")
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    for sizes in (np.abs(header["pixdim"][1:4]), spacing):
        if not ((sizes >= MIN_SPACING_MM) & (sizes <= MAX_SPACING_MM)).all():
            raise CaseError(
                f"{name} has a voxel size of {by(sizes)} mm, outside {MIN_SPACING_MM:g} to "
                f"{MAX_SPACING_MM:g} mm: its affine or pixdim is singular or invalid. {remedy}"
            )
    if abs(np.linalg.det(affine[:3, :3] / spacing)) < 0.1:
        raise CaseError(f"{name} has a singular affine. {remedy}")
    if (spacing * shape).max() > MAX_EXTENT_MM:
        raise CaseError(
            f"{name} spans {by(spacing * shape)} mm, over the limit of {MAX_EXTENT_MM:g} mm a "
            "side. Check its voxel size, or crop it to the head."
        )
