"""The DICOM readers. They import pydicom lazily, because every input is offered to them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nibabel.spatialimages import SpatialImage

from zoo_clinical.formats.dicom.signature import may_be_dicom
from zoo_core.cases.readers import Found, Reader
from zoo_core.images.sources import Source


class DicomReader(Reader):
    """The reader for MR studies."""

    def find(self, files: Sequence[Path]) -> Found:
        """Return one case for each MR study in `files`."""
        if not any(map(may_be_dicom, files)):
            return Found()
        from zoo_clinical.formats.dicom.discovery import find

        return find(files)

    def source_from_entry(self, entry: Mapping[str, Any]) -> Source:
        """Return the series that a record's `entry` describes."""
        from zoo_clinical.formats.dicom.source import SeriesSource

        return SeriesSource.from_entry(entry)

    def resolve_part(self, path: Path, name: str) -> Source | None:
        """Return the series `name` of the export at `path`, or None if that is not DICOM."""
        from zoo_clinical.formats.dicom.discovery import resolve_series

        return resolve_series(path, name)


class DicomSegReader(Reader):
    """The reader for DICOM Segmentation objects."""

    def can_read(self, path: Path) -> bool:
        """Return True if `path` is a DICOM Segmentation."""
        from zoo_clinical.formats.dicom.seg_reader import read_seg_summary

        return read_seg_summary(path) is not None

    def read(self, path: Path) -> SpatialImage:
        """Return the label map of the segmentation at `path`, or raise a CaseError."""
        from zoo_clinical.formats.dicom.seg_reader import read_seg

        return read_seg(path)
