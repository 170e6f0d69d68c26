"""Write NIfTI images as synthetic DICOM exports, for tests and benchmarks."""

from collections.abc import Mapping
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.spatialimages import SpatialImage
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

from zoo_clinical.formats.images import LPS_TO_RAS

PATIENT = {
    "SpecificCharacterSet": "ISO_IR 100",
    "PatientName": "Quixöte^Dulcinea",
    "PatientID": "H4471",
    "PatientBirthDate": "19570423",
    "PatientSex": "F",
    "PatientAddress": "12 Toboso Lane",
    "InstitutionName": "Mancha Infirmary",
    "StudyDate": "20210305",
    "StudyTime": "101500",
    "StudyID": "1",
    "Modality": "MR",
    "Manufacturer": "SIEMENS",
    "ImageType": "ORIGINAL\\PRIMARY\\M\\ND",
}


def _make_protocol(number: int, name: str, tr: float, te: float, **tags: Any) -> dict[str, Any]:
    timing = {"RepetitionTime": tr, "EchoTime": te, "ScanningSequence": "SE"}
    return {"SeriesNumber": number, "SeriesDescription": name} | timing | tags


PROTOCOLS = {
    "t1": _make_protocol(2, "AX T1", 500, 10),
    "t2": _make_protocol(3, "AX T2", 4500, 100),
    "flair": _make_protocol(
        4, "AX FLAIR", 9000, 120, InversionTime=2500, ScanningSequence="SE\\IR"
    ),
    "t1ce": _make_protocol(5, "AX T1 POST", 500, 10, ContrastBolusAgent="Gadovist"),
}


def make_slice_datasets(image: SpatialImage, tags: Mapping[str, Any]) -> list[Dataset]:
    """Return a classic dataset for each slice along the third axis. A tag of None is omitted."""
    tags = PATIENT | dict(tags)
    affine, voxels = LPS_TO_RAS @ image.affine, np.asarray(image.dataobj)
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    study = [str(tags[key]) for key in ("PatientID", "StudyDate", "StudyTime")]
    series = [*study, str(tags.get("SeriesNumber"))]
    common = {
        "SOPClassUID": uid.MRImageStorage,
        "StudyInstanceUID": uid.generate_uid(entropy_srcs=study),
        "SeriesInstanceUID": uid.generate_uid(entropy_srcs=series),
        "FrameOfReferenceUID": uid.generate_uid(entropy_srcs=[*study, "frame"]),
        "ImageOrientationPatient": _format_decimals((affine[:3, :2] / spacing[:2]).T),
        "PixelSpacing": _format_decimals(spacing[1::-1]),
        "SliceThickness": _format_decimals(spacing[2:]),
    } | tags
    template = _make_item(**{key: value for key, value in common.items() if value is not None})
    datasets = []
    for index in range(voxels.shape[2]):
        dataset = Dataset({element.tag: copy(element) for element in template})
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        dataset.SOPInstanceUID = uid.generate_uid(entropy_srcs=[repr(common), str(index)])
        dataset.InstanceNumber = index + 1
        dataset.ImagePositionPatient = _format_decimals((affine @ [0, 0, index, 1])[:3])
        pixels = voxels[:, :, index].T.astype(np.uint16)
        dataset.set_pixel_data(pixels, "MONOCHROME2", 16, generate_instance_uid=False)
        datasets.append(dataset)
    return datasets


def make_enhanced_dataset(classic: list[Dataset]) -> Dataset:
    """Return the `classic` slices as one enhanced multi-frame dataset."""
    first = classic[0]
    moved_prefixes = (
        "Image",
        "PixelSpacing",
        "SliceThickness",
        "Re",
        "Echo",
        "Inversion",
        "Scanning",
    )
    elements = (
        e for e in first if e.keyword == "ImageType" or not e.keyword.startswith(moved_prefixes)
    )
    dataset = _make_item(**{element.keyword: element.value for element in elements})
    dataset.file_meta = first.file_meta
    dataset.SOPClassUID = uid.EnhancedMRImageStorage
    dataset.EchoPulseSequence = "GRADIENT" if "GR" in first.ScanningSequence else "SPIN"
    dataset.NumberOfFrames = len(classic)
    dataset.PixelData = b"".join(frame.PixelData for frame in classic)
    dataset.SharedFunctionalGroupsSequence = [
        _make_item(
            MRTimingAndRelatedParametersSequence=[_make_item(RepetitionTime=first.RepetitionTime)],
            MRModifierSequence=[_make_item(InversionTimes=float(first.get("InversionTime", 0)))],
            PlaneOrientationSequence=[
                _make_item(ImageOrientationPatient=first.ImageOrientationPatient)
            ],
            PixelMeasuresSequence=[
                _make_item(PixelSpacing=first.PixelSpacing, SliceThickness=first.SliceThickness)
            ],
        )
    ]
    dataset.PerFrameFunctionalGroupsSequence = [
        _make_item(
            MREchoSequence=[_make_item(EffectiveEchoTime=float(frame.EchoTime))],
            FrameContentSequence=[
                _make_item(StackID="1", InStackPositionNumber=frame.InstanceNumber)
            ],
            PlanePositionSequence=[_make_item(ImagePositionPatient=frame.ImagePositionPatient)],
            PixelValueTransformationSequence=[
                _make_item(
                    RescaleIntercept=0, RescaleSlope=frame.get("RescaleSlope", 1), RescaleType="US"
                )
            ],
        )
        for frame in classic
    ]
    return dataset


def save_datasets(datasets: list[Dataset], directory: Path) -> list[Path]:
    """Save `datasets` under file names that reveal neither series nor order."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"IM{dataset.SOPInstanceUID[-12:]}" for dataset in datasets]
    for dataset, path in zip(datasets, paths, strict=True):
        dataset.save_as(path, enforce_file_format=True)
    return paths


def write_study(directory: Path, images: Mapping[str, SpatialImage], **tags: Any) -> Path:
    """Write each sequence in `images` to its own subdirectory, with PROTOCOLS and `tags`."""
    for name in PROTOCOLS.keys() & images.keys():
        save_datasets(
            make_slice_datasets(images[name], PROTOCOLS[name] | tags),
            directory / f"SE{PROTOCOLS[name]['SeriesNumber']}",
        )
    return directory


def _make_item(**values: Any) -> Dataset:
    item = Dataset()
    item.update(values)  # type: ignore[arg-type]
    return item


def _format_decimals(values: np.ndarray) -> list[str]:
    return [f"{value:.6f}" for value in values.ravel()]
