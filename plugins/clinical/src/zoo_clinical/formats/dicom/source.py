"""A DICOM series as a `Source`. Its text and its record entry contain no path and no free text."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self
from unicodedata import normalize

from zoo_clinical.formats.dicom.privacy import hash_text
from zoo_clinical.formats.images import convert_read_errors
from zoo_core.cases.locations import hide_path, reveal_path
from zoo_core.errors import CaseError
from zoo_core.images.nifti import Volume
from zoo_core.names import SEQUENCES

if TYPE_CHECKING:
    from zoo_clinical.formats.dicom.index import ExportIndex
    from zoo_clinical.formats.dicom.stacks import Stack


class CaseNames(NamedTuple):
    """The identifiers that the headers give a study."""

    id: str
    patient: str
    visit: str | None


@dataclass(frozen=True)
class SeriesSource:
    """One stack of a DICOM export, which can be pickled and stored in a record."""

    directory: Path  # contains its files. It is still a token if the user's cache lacks the path.
    key: str  # `Stack.key`
    number: str  # `Stack.name`
    uid: str  # the SeriesInstanceUID, or empty if that contains part of the identity
    reason: str = field(default="", compare=False)  # why the series was selected
    # The fields below are never recorded.
    cell: str = field(default="", compare=False)  # TOKEN#NUMBER[@STUDY], as a CSV names it
    label: str = field(default="", compare=False, repr=False)  # `Stack.label`
    names: CaseNames | None = field(default=None, compare=False, repr=False)
    patient_checksum: str | None = field(default=None, compare=False, repr=False)

    @classmethod
    def from_stack(cls, stack: Stack, **fields: Any) -> Self:
        """Return the source for `stack`, with the optional `fields`."""
        identity, uid = stack.header.identity, stack.header.series_uid
        is_uid_safe = re.fullmatch(r"[\d.]+", uid) and not any(
            len(value) > 3 and value in uid for value in (identity.id, identity.birth_date[2:])
        )
        directory = get_common_directory(stack.files)
        source = cls(
            directory,
            stack.key,
            stack.name,
            uid if is_uid_safe else "",
            label=stack.label,
            **fields,
        )
        vars(source)["stack"] = stack  # Fill the cached property.
        return source

    @classmethod
    def from_entry(cls, entry: Mapping[str, Any]) -> Self:
        """Return the source that `entry` describes. This is the inverse of `entry`."""
        if "location" in entry:
            directory, number = reveal_path(entry["location"]), entry["number"]
        else:  # Release 0.1.0 recorded the directory and the CSV cell.
            directory = Path(entry["folder"])
            number = entry["cell"].rpartition("#")[2].partition("@")[0]
        return cls(directory, entry["key"], number, entry["uid"], entry["why"])

    def entry(self) -> dict[str, Any]:
        """Return the JSON for a record, and store the directory in the user's cache."""
        fields = {"number": self.number, "key": self.key, "uid": self.uid, "why": self.reason}
        return {"reader": "dicom", "location": hide_path(self.directory)} | fields

    @cached_property
    def stack(self) -> Stack:
        """The stack, found again by its key. Raises a CaseError if it is not in `directory`."""
        from zoo_clinical.formats.dicom.index import find_stacks

        def select_by_key(index: ExportIndex) -> list[Stack]:
            return [s for study in index.studies for s in study.stacks if s.key == self.key]

        for directory in expand_hashed_path(self.directory):
            if stacks := find_stacks(directory, select_by_key)[1]:
                return stacks[0]
        raise CaseError(
            f"Series {self.number} is no longer at its location, or the user's cache does not have "
            "that location. Give the DICOM export with --scans."
        )

    @property
    def private_paths(self) -> tuple[Path, ...]:
        """The paths that no output may contain."""
        return (self.directory,)

    def __str__(self) -> str:
        return self.cell or f"{hide_path(self.directory)}#{self.number}"

    def files(self) -> Sequence[Path]:
        """Return the files of the series, or none if it is missing, which `open` reports."""
        try:
            return self.stack.files
        except CaseError:
            return []

    def open(self) -> Volume:
        """Decode the series, or raise a CaseError."""
        return _decode_cached(self.stack, f"Series {self.number}")

    def digest(self) -> str:
        """Return the hash of the pixels and the geometry."""
        with convert_read_errors(f"Series {self.number}", "DICOM"):
            return self.stack.digest


def get_common_directory(files: Sequence[Path]) -> Path:
    """Return the deepest directory that contains all `files`."""
    # os.path is several times faster than Path.parent over a large export.
    return Path(os.path.commonpath({os.path.dirname(path) for path in files}))  # noqa: PTH120


def expand_hashed_path(path: Path) -> list[Path]:
    """Return the existing paths that `path` may mean.

    The records and CSV files of release 0.1.0 have a short hash, such as {3fa}, for some directory
    names.
    """
    candidates = [Path()]
    for name in path.parts:
        candidates = [child for parent in candidates for child in _match_children(parent, name)]
    return candidates


def _match_children(directory: Path, name: str) -> list[Path]:
    if os.path.lexists(directory / name):
        return [directory / name]
    if match := re.fullmatch(r"\{([0-9a-f]{3})\}", name):
        with suppress(OSError):
            children = sorted(directory.iterdir())
            return [c for c in children if hash_text(normalize("NFC", c.name), 3) == match[1]]
    return []


@lru_cache(maxsize=len(SEQUENCES))  # enough for one case, which is opened more than once
def _decode_cached(stack: Stack, name: str) -> Volume:
    from zoo_clinical.formats.dicom.decoding import decode_stack

    return decode_stack(stack, name)
