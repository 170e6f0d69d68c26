"""Keeping private paths, such as those of a DICOM export, out of an output directory.

Each one is stored as a token, which only the user's cache maps back to the path.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from zoo_core.cases import Case
from zoo_core.cases.locations import is_path_token, redact_paths, reveal_path
from zoo_core.images.sources import SourceEntry, as_source

# The record fields that hold paths or free text. All others hold IDs, hashes, options or numbers.
TEXT_FIELDS = (
    *("sequences", "dropped_sequences", "brain_mask", "reference"),
    *("absent_regions", "warnings", "details"),
)


def redact_fields(fields: dict[str, Any], case: Case) -> dict[str, Any]:
    """Return the record `fields` with a token in place of each private path of `case`."""
    text_fields = {name: fields[name] for name in TEXT_FIELDS if name in fields}
    return fields | redact_paths(text_fields, case.private_paths)


def get_source_entries(case: Case) -> dict[str, SourceEntry]:
    """Return the unredacted location of each sequence of `case`, in the form of a record."""
    return {name: as_source(source).entry() for name, source in case.sequences.items()}


def reveal_entry(entry: SourceEntry) -> SourceEntry:
    """Undo the redaction of a file's `entry`. A reader's entry is left to that reader."""
    if isinstance(entry, str):
        return str(reveal_path(entry))
    return entry if "reader" in entry else entry | {"path": str(reveal_path(entry["path"]))}


def list_private_paths(entries: Iterable[SourceEntry | None]) -> tuple[Path, ...]:
    """Return the path of each token in the recorded `entries`."""
    values: list[Any] = []
    for entry in entries:
        values += entry.values() if isinstance(entry, dict) else [entry]
    tokens = [value for value in values if isinstance(value, str) and is_path_token(value)]
    return tuple(map(reveal_path, dict.fromkeys(tokens)))
