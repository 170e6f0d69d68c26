"""Decode a stack with dcm2niix, which handles vendors' scalings and the common compressions."""

import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import dcm2niix
import nibabel as nib
import numpy as np
import pydicom
from pydicom import uid
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate, generate_frames
from pydicom.valuerep import format_number_as_ds

from zoo_clinical.formats.dicom.elements import suppress_warnings
from zoo_clinical.formats.dicom.headers import Frame
from zoo_clinical.formats.dicom.stacks import Stack, group_by
from zoo_clinical.formats.images import LPS_TO_RAS, convert_read_errors
from zoo_core.errors import CaseError
from zoo_core.images.nifti import Volume, open_nifti

# Ignore the user's defaults, write no sidecar or comment, do not compress, and merge all slices.
_DCM2NIIX_OPTIONS = ("-g", "i", "-b", "n", "-c", "", "-z", "n", "-m", "y", "-f", "volume")
_COPIED_KEYWORDS = """StudyInstanceUID SeriesInstanceUID SeriesNumber StudyDate StudyTime Modality
    MRAcquisitionType Rows Columns SamplesPerPixel PhotometricInterpretation BitsAllocated
    BitsStored HighBit PixelRepresentation"""


def decode_stack(stack: Stack, name: str, stride: int = 1) -> Volume:
    """Return every `stride`th slice of `stack` as an in-memory volume.

    Raises:
        CaseError: If the stack is invalid or cannot be decoded. The message starts with `name`.
    """
    if stack.error:
        raise CaseError(f"{name} {stack.error}. Export it again, or name another in a CSV.")
    frames, grid = stack.layout.frames[::stride], stack.layout.grid[::stride]
    if len(frames) < 2:
        raise CaseError(f"{name} is a single slice. Name a series that forms a volume.")
    with TemporaryDirectory() as temporary_name:
        directory = Path(temporary_name)
        with convert_read_errors(name, "DICOM"), suppress_warnings():
            _write_single_frame_files(frames, grid.affine, directory)
        # The output of dcm2niix is discarded, because it may name the patient.
        command = [dcm2niix.bin, *_DCM2NIIX_OPTIONS, directory]
        return_code = subprocess.run(command, capture_output=True, check=False).returncode
        outputs = list(directory.glob("*.nii"))
        volume = open_nifti(outputs[0], name) if len(outputs) == 1 and return_code == 0 else None
        if not (volume and _matches_grid(volume, LPS_TO_RAS @ grid.affine, grid.spatial_shape)):
            raise CaseError(
                f"{name} cannot be decoded into the volume that its headers describe. "
                "Export it again, uncompressed, or name another in a CSV."
            )
        voxels, slope, intercept = volume.read()
    for text_field in ("descrip", "aux_file", "db_name", "intent_name"):
        volume.header[text_field] = b""
    return replace(volume, read=lambda: (voxels.copy(order="K"), slope, intercept))


def _write_single_frame_files(frames: Sequence[Frame], affine: np.ndarray, directory: Path) -> None:
    """Write `frames` to `directory` as classic files that dcm2niix reads correctly.

    dcm2niix cannot read deflated files, and ignores the per-frame scaling and the frame order of
    enhanced files. It also takes the distance between the first two slices as the slice spacing,
    so the error of rounded positions accumulates.
    """
    first_gap = np.linalg.norm(np.subtract(frames[1].position, frames[0].position))
    drift_in_slices = abs(first_gap / np.linalg.norm(affine[:3, 0]) - 1) * len(frames)
    if drift_in_slices < 0.25 and all(f.frame_index is None and f.header.is_plain for f in frames):
        for slice_index, frame in enumerate(frames):
            shutil.copyfile(frame.path, directory / f"{slice_index}.dcm")
        return
    positions = nib.affines.apply_affine(affine, np.outer(range(len(frames)), [1, 0, 0]))
    for file_frames in group_by(enumerate(frames), lambda pair: pair[1].path):
        for slice_index, dataset in _convert_to_classic(file_frames):
            dataset.ImagePositionPatient = _format_decimals(positions[slice_index].tolist())
            dataset.save_as(directory / f"{slice_index}.dcm", enforce_file_format=True)


def _convert_to_classic(frames: list[tuple[int, Frame]]) -> Iterator[tuple[int, pydicom.Dataset]]:
    """Yield (slice index, classic dataset) for the frames of one file, without decoding pixels."""
    first_frame = frames[0][1]
    source = pydicom.dcmread(first_frame.path, force=True)
    syntax = source.file_meta.get("TransferSyntaxUID")
    if syntax is None or syntax.is_deflated:
        is_implicit = source.original_encoding[0]
        syntax = uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
    count, data = int(source.get("NumberOfFrames") or 1), source.PixelData
    if syntax.is_compressed:
        pixels = [encapsulate([frame]) for frame in generate_frames(data, number_of_frames=count)]
    else:
        size = source.Rows * source.Columns * source.BitsAllocated // 8
        pixels = [data[index * size : (index + 1) * size] for index in range(count)]

    dataset = pydicom.Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    for keyword in _COPIED_KEYWORDS.split():
        if keyword in source:
            dataset.add(source[keyword])
    dataset.SOPClassUID = uid.MRImageStorage
    dataset.ImageOrientationPatient = _format_decimals(first_frame.header.orientation)
    dataset.PixelSpacing = _format_decimals(first_frame.header.pixel_spacing)
    for slice_index, frame in frames:
        dataset.InstanceNumber, dataset.SOPInstanceUID = slice_index + 1, f"2.25.{slice_index + 1}"
        dataset.RescaleSlope, dataset.RescaleIntercept = _format_decimals(frame.scaling)
        dataset.add_new("PixelData", source["PixelData"].VR, pixels[frame.frame_index or 0])
        yield slice_index, dataset


def _format_decimals(numbers: Sequence[float]) -> list[str]:
    return [format_number_as_ds(number) for number in numbers]


def _matches_grid(volume: Volume, affine: np.ndarray, shape: Sequence[int]) -> bool:
    """Return True if `volume` has the corners of the given grid, in any axis order."""
    corners = np.indices((2, 2, 2)).reshape(3, -1).T * (np.array(volume.shape) - 1)
    grid_indices = nib.affines.apply_affine(np.linalg.inv(affine) @ volume.affine, corners)
    offsets = np.array([grid_indices.min(axis=0), grid_indices.max(axis=0) - shape + 1])
    return sorted(volume.shape) == sorted(shape) and bool(np.abs(offsets).max() < 0.5)
