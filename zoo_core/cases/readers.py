"""The interface through which plugins add image formats other than NIfTI."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nibabel.spatialimages import SpatialImage

from zoo_core.cases.case import Case
from zoo_core.images.sources import Source


@dataclass(frozen=True)
class Found:
    """The result of `Reader.find`."""

    cases: Sequence[Case] = ()
    passed_over: Sequence[tuple[str, str]] = ()  # (description, reason) of each unused image
    claimed: frozenset[Path] = field(default_factory=frozenset)  # every file that was recognised
    masks: Sequence[Case] = ()  # cases with only an `id` and a `reference`, for scoring


class Reader:
    """An image format. With one image per file, only `read` is required."""

    def read(self, path: Path) -> SpatialImage:
        """Read a file with one of the spec's `endings` as a nibabel image, or raise CaseError.

        A mask that names its labels has their convention in `extra["label_convention"]`, or in
        `extra["label_error"]` the reason why it has none.
        """
        raise NotImplementedError

    def can_read(self, path: Path) -> bool:
        """Return True if `read` accepts the DICOM file at `path`, which may have no extension."""
        return False

    def get_files(self, path: Path) -> Sequence[Path]:
        """Return the header file `path` and any separate files that hold its voxels."""
        return [path]

    def find(self, files: Sequence[Path]) -> Found:
        """Find cases by content among `files`: all unrecognised files under one input path."""
        return Found()

    def source_from_entry(self, entry: Mapping[str, Any]) -> Source:
        """Rebuild a source from the `entry` that a result record stores for it."""
        raise NotImplementedError

    def resolve_part(self, path: Path, name: str) -> Source | None:
        """Resolve PATH#NAME to a source such as a series, or None. `name` is "" for a directory."""
        return None
