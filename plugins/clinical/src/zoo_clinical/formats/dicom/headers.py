"""Scan DICOM files for the header fields that series selection needs, without reading pixels."""

import mmap
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pydicom.uid import MediaStorageDirectoryStorage

from zoo_clinical.formats.dicom.elements import ElementReader, ElementValues, FileElements
from zoo_clinical.formats.dicom.privacy import PatientIdentity
from zoo_clinical.formats.dicom.signature import SIGNATURE_LENGTH, has_dicom_signature

_NAME_KEYWORDS = ("PatientName", "OtherPatientNames", "PatientBirthName")
_ADDRESS_KEYWORDS = ("PatientAddress", "InstitutionName", "InstitutionAddress")
_FRAME_KEYWORDS = """SOPInstanceUID InstanceNumber ImagePositionPatient AcquisitionTime
    AcquisitionDateTime RescaleSlope RescaleIntercept""".split()  # noqa: SIM905
_SERIES_KEYWORDS = """
    MediaStorageSOPClassUID SOPClassUID StudyInstanceUID SeriesInstanceUID
    PatientID PatientBirthDate PatientSex StudyDate StudyTime SeriesDate SeriesTime AcquisitionDate
    Modality SeriesNumber SeriesDescription BodyPartExamined
    ImageType FrameType ComplexImageComponent AcquisitionContrast MRAcquisitionType
    ScanningSequence EchoPulseSequence EchoPlanarPulseSequence InversionRecovery
    RepetitionTime EchoTime EffectiveEchoTime InversionTime InversionTimes FlipAngle
    DiffusionBValue ContrastBolusAgent ContrastBolusVolume ContrastBolusAgentAdministered
    Rows Columns SamplesPerPixel PixelSpacing ImageOrientationPatient
"""
_HEADER_KEYWORDS = (*_SERIES_KEYWORDS.split(), *_NAME_KEYWORDS, *_ADDRESS_KEYWORDS)
_NO_AGENT_VALUES = {"", "0", "N", "NO", "NONE", "N/A", "NA", "NATIVE", "WITHOUT", "-"}
# Enhanced MR elements and values, with the equivalent value of the classic ScanningSequence.
_ENHANCED_TECHNIQUES = (
    ("EchoPulseSequence", "SPIN", "SE"),
    ("EchoPulseSequence", "GRADIENT", "GR"),
    ("EchoPlanarPulseSequence", "YES", "EP"),
    ("InversionRecovery", "YES", "IR"),
)


class SeriesHeader(NamedTuple):
    """The fields that frames share. TR, TE and TI are in milliseconds. An absent number is 0."""

    identity: PatientIdentity
    study_uid: str
    study_date: str
    study_time: str
    series_uid: str
    series_number: str
    modality: str
    sop_class: str
    description: str
    body_part: str
    image_type: tuple[str, ...]
    technique: frozenset[str]  # any of SE, GR, IR and EP, and 2D or 3D
    tr: float
    te: float
    ti: float
    flip_angle: float
    b_value: float
    has_contrast_tag: bool
    size: tuple[int, int]  # rows and columns
    is_colour: bool
    pixel_spacing: tuple[float, ...]
    orientation: tuple[float, ...]
    is_plain: bool  # True if the file has a preamble and is not deflated


class Frame(NamedTuple):
    """One slice: a classic file, or one frame of an enhanced multi-frame file."""

    path: Path
    header: SeriesHeader
    instance: str
    frame_index: int | None  # None in a classic file
    position: tuple[float, ...]  # in LPS millimetres
    acquisition_time: str  # YYYYMMDDHHMMSS, or empty
    scaling: tuple[float, float]  # slope and intercept
    pixel_offset: int | None  # in bytes. None if the file is truncated.


class DamagedFileError(Exception):
    """A DICOM file whose SeriesInstanceUID cannot be read."""


class HeaderScanner:
    """A reader of frames, which shares one SeriesHeader object among equal headers."""

    def __init__(self) -> None:
        self._reader = ElementReader([*_HEADER_KEYWORDS, *_FRAME_KEYWORDS])
        self._headers: dict[tuple[Any, ...], SeriesHeader] = {}

    def read_frames(self, path: Path) -> list[Frame] | None:
        """Return the frames of `path`: an empty list for a DICOMDIR, and None if it is not DICOM.

        Raises:
            DamagedFileError: If the file is DICOM, but its series cannot be identified.
        """
        with path.open("rb", buffering=0) as file:
            if not has_dicom_signature(file.read(SIGNATURE_LENGTH)):
                return None
            # Memory mapping saves the system call of pydicom's `tell` at every element.
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapped:
                try:
                    return self._make_frames(path, self._reader.read(mapped))
                except Exception as error:  # pydicom raises many types on a corrupt file.
                    raise DamagedFileError from error

    def _make_frames(self, path: Path, elements: FileElements) -> list[Frame]:
        if elements.values.get("MediaStorageSOPClassUID") == MediaStorageDirectoryStorage:
            return []
        if "SeriesInstanceUID" not in elements.values:
            raise DamagedFileError
        frames = [
            self._make_frame(path, elements, elements.values | frame_values, index)
            for index, frame_values in enumerate(elements.per_frame_values)
        ]
        return frames or [self._make_frame(path, elements, elements.values, None)]

    def _make_frame(
        self, path: Path, elements: FileElements, values: ElementValues, frame_index: int | None
    ) -> Frame:
        key = (*map(values.get, _HEADER_KEYWORDS), elements.is_plain)
        if key not in self._headers:
            self._headers[key] = _make_header(values, elements.is_plain)
        time = _get_text(values, "AcquisitionTime", "SeriesTime").replace(":", "")
        date = _get_text(values, "AcquisitionDate", "SeriesDate", "StudyDate") if time else ""
        return Frame(
            path,
            self._headers[key],
            _get_text(values, "InstanceNumber", "SOPInstanceUID"),
            frame_index,
            _get_numbers(values, "ImagePositionPatient"),
            _get_text(values, "AcquisitionDateTime") or date + time,
            (_get_number(values, "RescaleSlope") or 1.0, _get_number(values, "RescaleIntercept")),
            elements.pixel_offset,
        )


def _make_header(values: ElementValues, is_plain: bool) -> SeriesHeader:
    get_text, get_number = partial(_get_text, values), partial(_get_number, values)
    technique = {*get_text("ScanningSequence").split("\\"), get_text("MRAcquisitionType")}
    technique |= {code for name, value, code in _ENHANCED_TECHNIQUES if get_text(name) == value}
    image_type = (
        get_text("FrameType", "ImageType"),
        get_text("ComplexImageComponent"),
        get_text("AcquisitionContrast"),
    )
    agent = get_text("ContrastBolusAgent", "ContrastBolusAgentAdministered").upper()
    return SeriesHeader(
        identity=PatientIdentity(
            get_text("PatientID"),
            tuple(map(get_text, _NAME_KEYWORDS)),
            get_text("PatientBirthDate"),
            get_text("PatientSex"),
            tuple(map(get_text, _ADDRESS_KEYWORDS)),
        ),
        study_uid=get_text("StudyInstanceUID"),
        study_date=get_text("StudyDate", "SeriesDate", "AcquisitionDate"),
        study_time=get_text("StudyTime"),
        series_uid=get_text("SeriesInstanceUID"),
        series_number=f"{get_number('SeriesNumber'):.0f}",
        modality=get_text("Modality"),
        sop_class=get_text("SOPClassUID"),
        description=get_text("SeriesDescription"),
        body_part=get_text("BodyPartExamined"),
        image_type=tuple("\\".join(image_type).upper().split("\\")),
        technique=frozenset(technique),
        tr=get_number("RepetitionTime"),
        te=get_number("EffectiveEchoTime", "EchoTime"),
        ti=get_number("InversionTimes", "InversionTime"),
        flip_angle=get_number("FlipAngle"),
        b_value=get_number("DiffusionBValue"),
        has_contrast_tag=agent not in _NO_AGENT_VALUES or get_number("ContrastBolusVolume") > 0,
        size=(int(get_number("Rows")), int(get_number("Columns"))),
        is_colour=get_number("SamplesPerPixel") > 1,
        pixel_spacing=_get_numbers(values, "PixelSpacing"),
        orientation=_get_numbers(values, "ImageOrientationPatient"),
        is_plain=is_plain,
    )


def _get_text(values: ElementValues, *keywords: str) -> str:
    """Return the first non-empty value among `keywords`, or an empty string."""
    for keyword in keywords:
        if values.get(keyword):
            return values[keyword]
    return ""


def _get_numbers(values: ElementValues, *keywords: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, _get_text(values, *keywords).split("\\")))
    except ValueError:
        return ()


def _get_number(values: ElementValues, *keywords: str) -> float:
    return next(iter(_get_numbers(values, *keywords)), 0.0)
