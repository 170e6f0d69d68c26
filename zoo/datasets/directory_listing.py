"""Walking an input directory, skipping hidden files and earlier results."""

import fnmatch
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from zoo.datasets.filename_parsing import ParsedFilename, parse_filename, strip_image_extension
from zoo.datasets.path_patterns import SKIPPED_DIRECTORIES
from zoo_core.images.sources import get_image_extension
from zoo_core.names import IGNORE_MARKER_FILENAME, SEQUENCES

MAX_DIRECTORY_DEPTH = 100
# Files that hold the voxels of a detached header, such as Analyze's .hdr.
_VOXEL_FILE_EXTENSIONS = (".img", ".img.gz", ".raw", ".raw.gz", ".zraw")
_IGNORE_MARKER_REASON = (
    f"it is part of an earlier result, or of another directory with a {IGNORE_MARKER_FILENAME}"
)


@dataclass
class Listing:
    """The entries of one directory, by kind."""

    directory: Path
    images: list[ParsedFilename] = field(default_factory=list)
    output_masks: dict[Path, str] = field(default_factory=dict)  # zoo's, with their conventions
    other_files: list[Path] = field(default_factory=list)
    subdirectories: list[Path] = field(default_factory=list)
    skipped_directories: dict[Path, str] = field(default_factory=dict)  # with reasons
    has_ignore_marker: bool = False
    error: str | None = None

    @property
    def files(self) -> list[Path]:
        """The files of every kind."""
        return [*(image.path for image in self.images), *self.output_masks, *self.other_files]


def walk_directory(root: Path) -> Iterator[Listing]:
    """Yield the listings of `root` and its descendants, depth first. Link cycles are cut.

    A directory that is unreadable, or nested beyond `MAX_DIRECTORY_DEPTH`, has its `error` set.
    """
    return _walk_listing(_list_directory(root), frozenset())


def read_sidecar_convention(mask: Path) -> str | None:
    """Return `label_convention` from the JSON file beside `mask`, or None if there is none."""
    try:
        sidecar = mask.with_name(f"{strip_image_extension(mask.name)}.json")
        return str(json.loads(sidecar.read_bytes())["label_convention"])
    except OSError, ValueError, KeyError, TypeError, RecursionError:
        return None


def _walk_listing(listing: Listing, ancestors: frozenset[Path]) -> Iterator[Listing]:
    """Yield `listing` and its descendants. `ancestors` are the resolved directories above it.

    `listing` is modified: it records its skipped children and receives their sequence images.
    """
    if listing.subdirectories and len(ancestors) >= MAX_DIRECTORY_DEPTH:
        listing.error = (
            f"Directories are nested deeper than the limit of {MAX_DIRECTORY_DEPTH} levels, below "
            f"{listing.directory}. Move the scans up."
        )
    if listing.error or not listing.subdirectories:
        yield listing
        return
    real_path = listing.directory.resolve()
    if real_path in ancestors:
        return
    children = []
    for child in map(_list_directory, listing.subdirectories):
        if child.has_ignore_marker:
            listing.skipped_directories[child.directory] = _IGNORE_MARKER_REASON
        else:
            children.append(child)
    _flatten_sequence_directories(listing, children)
    yield listing
    for child in children:
        yield from _walk_listing(child, ancestors | {real_path})


def _list_directory(directory: Path) -> Listing:
    """Classify the visible entries of `directory`. An OSError sets the listing's `error`."""
    listing = Listing(directory)
    try:
        entries = {entry.name: entry for entry in os.scandir(directory)}
    except OSError as error:
        listing.error = f"{directory} cannot be read ({error.strerror}). Check its permissions."
        return listing
    listing.has_ignore_marker = IGNORE_MARKER_FILENAME in entries
    voxel_files = {name for name in entries if name.lower().endswith(_VOXEL_FILE_EXTENSIONS)}
    header_stems = set(map(strip_image_extension, entries.keys() - voxel_files))
    for name in sorted(name for name in entries if name[0] != "." and name != "__MACOSX"):
        path = directory / name
        if _is_directory(entries[name]):
            sibling_globs, reason = SKIPPED_DIRECTORIES.get(name, ((), ""))
            if any(fnmatch.filter(entries, glob) for glob in sibling_globs):
                listing.skipped_directories[path] = reason
            else:
                listing.subdirectories.append(path)
        elif name in voxel_files and Path(name.removesuffix(".gz")).stem in header_stems:
            continue  # The header file represents the image.
        elif not get_image_extension(name):
            listing.other_files.append(path)
        else:
            has_sidecar = f"{strip_image_extension(name)}.json" in entries
            if has_sidecar and (convention := read_sidecar_convention(path)):
                listing.output_masks[path] = convention
            else:
                listing.images.append(parse_filename(path))
    return listing


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # for example, a symbolic link to itself
        return False


def _flatten_sequence_directories(parent: Listing, children: Sequence[Listing]) -> None:
    """Move images into `parent` from each child that is named after a sequence or like a file."""
    candidates = [
        (child, parse_filename(child.directory))
        for child in children
        if child.images and len({image.role for image in child.images} & set(SEQUENCES)) <= 1
    ]
    roles = {name.role for child, name in candidates if _has_only_role(child, name.role)}
    has_sequence_directories = len(roles.intersection(SEQUENCES)) > 1
    for child, name in candidates:
        if name.role is None:
            continue
        role = name.role if _has_only_role(child, name.role) else None
        is_sequence_directory = has_sequence_directories and role is not None
        is_named_like_file = get_image_extension(name.path.name) or name.path.name.startswith(
            parent.directory.name
        )
        if is_sequence_directory and not name.case_id:
            for image in child.images:
                parent.images.append(replace(image, role=role, skip_reason=name.skip_reason))
        elif len(child.images) == 1 and (is_named_like_file or is_sequence_directory):
            # In Kaggle's copies of BraTS the file has another number, so the directory's is used.
            parent.images.append(replace(name, path=child.images[0].path, role=role))
        else:
            continue
        child.images = []


def _has_only_role(listing: Listing, role: str | None) -> bool:
    return all(image.role in (role, None) for image in listing.images)
