"""A cached index of the studies in a directory, so that it is scanned once for all its series."""

import glob
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISREG

from rich.console import Console
from rich.progress import track

from zoo_clinical.formats.dicom.elements import suppress_warnings
from zoo_clinical.formats.dicom.headers import DamagedFileError, Frame, HeaderScanner
from zoo_clinical.formats.dicom.signature import may_be_dicom
from zoo_clinical.formats.dicom.stacks import Stack, Study, group_into_studies

_MAX_CACHED_INDEXES = 8
_MIN_FILES_FOR_PROGRESS_BAR = 500

FileStats = dict[Path, tuple[int, int]]  # each file's size and modification time


@dataclass(frozen=True, eq=False)
class ExportIndex:
    """The studies found in a set of files."""

    studies: list[Study]
    dicom_files: frozenset[Path]
    damaged_files: frozenset[Path]  # the DICOM files that identify no series
    file_stats: FileStats  # of all scanned files, DICOM or not


_index_cache: dict[Path, ExportIndex] = {}


def build_index(root: Path, files: Sequence[Path]) -> ExportIndex:
    """Scan the headers of `files`, and cache the resulting index under `root`."""
    scanner, file_stats = HeaderScanner(), _stat_files(files)
    frames: list[Frame] = []
    dicom_files, damaged_files = set(), set()
    with suppress_warnings():
        for path in track(
            sorted(file_stats, key=str),
            "Reading DICOM headers",
            console=Console(stderr=True),
            transient=True,
            disable=len(file_stats) < _MIN_FILES_FOR_PROGRESS_BAR or not sys.stderr.isatty(),
        ):
            try:
                file_frames = scanner.read_frames(path)
            except OSError:
                continue  # The application reports the files that no reader claims.
            except DamagedFileError:
                file_frames = []
                damaged_files.add(path)
            if file_frames is not None:
                dicom_files.add(path)
                frames += file_frames
    studies = group_into_studies(frames)
    index = ExportIndex(studies, frozenset(dicom_files), frozenset(damaged_files), file_stats)
    _index_cache.pop(root, None)  # The most recent index is inserted last.
    _index_cache[root] = index
    for evicted_root in list(_index_cache)[:-_MAX_CACHED_INDEXES]:
        _index_cache.pop(evicted_root, None)
    return index


def find_stacks(
    root: Path, select: Callable[[ExportIndex], list[Stack]]
) -> tuple[ExportIndex, list[Stack]]:
    """Return the index of the directory or file `root`, and the stacks that `select` returns.

    `root` is scanned again only if a change to its files may affect the selection.
    """
    index = _index_cache.get(root)
    stacks = select(index) if index else []
    if index and len(stacks) == 1 and not stacks[0].error:
        files = stacks[0].files
        if _stat_files(files) == {path: index.file_stats[path] for path in files}:
            return index, stacks
    # Unlike Path.glob, this follows symbolic links to directories and skips hidden files.
    names = glob.glob("**", root_dir=root, recursive=True)  # noqa: PTH207
    files = [root / name for name in names] or [root]
    if index is None or _is_stale(index, _stat_files(files)):
        index = build_index(root, files)
    return index, select(index)


def _is_stale(index: ExportIndex, file_stats: FileStats) -> bool:
    changed = (path for path, stat in file_stats.items() if index.file_stats.get(path) != stat)
    return not index.dicom_files <= file_stats.keys() or any(map(may_be_dicom, changed))


def _stat_files(files: Iterable[Path]) -> FileStats:
    file_stats = {}
    for path in files:
        with suppress(OSError):
            stat = path.stat()
            if S_ISREG(stat.st_mode):
                file_stats[path] = stat.st_size, stat.st_mtime_ns
    return file_stats
