"""Dispatching files to the readers that plugins register."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from zoo.datasets.path_patterns import NON_IMAGE_FILENAME
from zoo_core.cases.readers import Found, Reader
from zoo_core.images.nifti import is_dicom
from zoo_core.images.sources import Source
from zoo_core.registry import installed

_NON_IMAGE = re.compile(NON_IMAGE_FILENAME, re.IGNORECASE)


def find_with_readers(files: Sequence[Path]) -> Found:
    """Pass `files` to each reader's `find` in turn, omitting those that are already claimed.

    No reader is imported unless one of `files` may be an image.
    """
    unclaimed = [
        path
        for path in files
        if path.is_file() and (not _NON_IMAGE.fullmatch(path.name) or is_dicom(path))
    ]
    total = Found()
    readers = _iter_readers()
    while unclaimed and (reader := next(readers, None)):
        found = reader.find(unclaimed)
        total = Found(
            [*total.cases, *found.cases],
            [*total.passed_over, *found.passed_over],
            total.claimed | found.claimed,
            [*total.masks, *found.masks],
        )
        unclaimed = [path for path in unclaimed if path not in found.claimed]
    return total


def resolve_with_readers(path: Path, name: str) -> Source | None:
    """Return the first source that a reader's `resolve_part` gives for `path` and `name`."""
    return next(filter(None, (reader.resolve_part(path, name) for reader in _iter_readers())), None)


def _iter_readers() -> Iterator[Reader]:
    """Import the readers lazily. Those without extensions come first, as they find by content."""
    specs = [entry.spec for entry in installed().list_entries("reader")]
    for spec in sorted(specs, key=lambda spec: bool(spec.endings)):
        yield installed().resolve("reader", spec.name)()
