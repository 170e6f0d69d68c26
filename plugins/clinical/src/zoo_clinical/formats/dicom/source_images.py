"""The source series of a result, for the writers of DICOM objects that refer to it."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from typing import Self

import numpy as np
import pydicom
from pydicom.datadict import tag_for_keyword
from pydicom.uid import UID, generate_uid

from zoo_clinical.formats.dicom.elements import suppress_warnings
from zoo_clinical.formats.dicom.source import SeriesSource
from zoo_clinical.formats.dicom.stacks import Stack
from zoo_clinical.formats.images import LPS_TO_RAS
from zoo_clinical.formats.segments import SegmentType, encode_segments
from zoo_core.errors import CaseError
from zoo_core.images.resampling import resample
from zoo_core.results.saved import SavedResult

MANUFACTURER = "glioma-zoo"
RESEARCH_NOTICE = "Glioma segmentation. For research only, not for diagnosis"
# Type 2 elements, which must be present even if empty. Anonymisers often remove them.
TYPE_2_KEYWORDS = """PatientID PatientName PatientBirthDate PatientSex AccessionNumber StudyID
    StudyDate StudyTime ReferringPhysicianName""".split()  # noqa: SIM905


@dataclass(frozen=True)
class MaskOnSeries:
    """A saved mask, resampled to the grid of one of its DICOM series."""

    saved: SavedResult
    stack: Stack
    segment_map: np.ndarray  # (slices, rows, columns) segment numbers
    segment_types: list[SegmentType]

    @classmethod
    def from_result(cls, saved: SavedResult) -> Self:
        """Resample the mask of `saved`. Raise a CaseError if the case has no DICOM series."""
        name, source = _select_source(saved)
        segment_map, segment_types = encode_segments(saved)
        grid = source.stack.layout.grid
        mask_to_series_mm = np.array(saved.record.transforms.get(name, np.eye(4)))
        series_to_mask = np.linalg.inv(mask_to_series_mm @ saved.labels.affine) @ LPS_TO_RAS
        segment_map = resample(
            segment_map, series_to_mask @ grid.affine, grid.spatial_shape, nearest=True
        )
        return cls(saved, source.stack, segment_map, segment_types)

    @property
    def model_name(self) -> str:
        """The model's name as a valid DICOM long string."""
        name = self.saved.record.model or MANUFACTURER
        return name.encode("ascii", "replace").decode().replace("\\", "/")[-64:]

    @property
    def algorithm_type(self) -> str:
        return "SEMIAUTOMATIC" if self.saved.edited else "AUTOMATIC"

    @property
    def series_description(self) -> str:
        return f"{MANUFACTURER} {'corrected' if self.saved.edited else 'mask'}, for research only"

    def get_series_number(self, offset: int) -> int:
        """Return the source's series number plus `offset`, within the range of a DICOM integer."""
        return (abs(int(self.stack.header.series_number)) + offset) % 2**31

    def make_uid(self, purpose: str) -> UID:
        """Derive a UID from `purpose`, the result and the package version, so reruns reuse it."""
        saved = self.saved
        mask_hash = hashlib.sha256(self.segment_map.tobytes()).hexdigest()
        entropy = [purpose, saved.id, str(saved.edited), self.stack.header.series_uid, mask_hash]
        return generate_uid(entropy_srcs=[*entropy, self.model_name, version("glioma-zoo")])

    def read_source_headers(self) -> list[pydicom.Dataset]:
        """Return the header of each source file, in slice order, with absent Type 2 elements empty.

        Raises:
            KeyError: FrameOfReferenceUID is absent. `convert_write_errors` converts this error.
        """
        paths = dict.fromkeys(frame.path for frame in self.stack.layout.frames)
        headers: list[pydicom.Dataset] = [
            pydicom.dcmread(path, stop_before_pixels=True, force=True) for path in paths
        ]
        for header in headers:
            if not header.get("FrameOfReferenceUID"):
                raise KeyError("FrameOfReferenceUID")
            for keyword in TYPE_2_KEYWORDS:
                header.setdefault(keyword, "")
        return headers

    @contextmanager
    def convert_write_errors(self, object_name: str) -> Iterator[None]:
        """Convert an error about the source's headers to a CaseError that quotes no value."""
        try:
            with suppress_warnings():
                yield
        except (ValueError, TypeError, AttributeError, KeyError) as error:
            keywords = filter(tag_for_keyword, re.findall(r"\b[A-Z]\w{3,}", str(error)))
            cause = ", ".join(dict.fromkeys(keywords)) or "an element"
            raise CaseError(
                f"No {object_name} can refer to series {self.stack.name}: {cause} is missing or "
                "invalid. Export the study again with complete headers, or use --write nrrd.",
                case_id=self.saved.id,
            ) from None


def _select_source(saved: SavedResult) -> tuple[str, SeriesSource]:
    """Return (sequence name, series) for the DICOM series that a written object references.

    The order of preference is the output grid's series, an identity registration, and then t1ce.

    Raises:
        CaseError: The case has no DICOM series.
    """
    record = saved.record
    sources = {name: s for name, s in saved.case.sequences.items() if isinstance(s, SeriesSource)}
    if not sources:
        raise CaseError(
            "A DICOM object refers to DICOM series, and this case has none. "
            "Segment the DICOM export itself, or use --write nrrd.",
            case_id=saved.id,
        )

    def compute_rank(name: str) -> tuple[bool, ...]:
        is_identity = np.allclose(record.transforms.get(name, np.eye(4)), np.eye(4), atol=1e-6)
        return name == record.grid, is_identity, name == "t1ce"

    name = max(sources, key=compute_rank)
    return name, sources[name]
