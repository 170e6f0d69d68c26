"""Group frames into studies, and into stacks of slices that may each form a volume."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from highdicom import VolumeGeometry
from highdicom.spatial import get_volume_positions

from zoo_clinical.formats.dicom.headers import Frame, SeriesHeader
from zoo_clinical.formats.dicom.privacy import hash_text
from zoo_core.images.nifti import MAX_VOXELS

# Relative to the slice spacing. Headers round positions, while a missing slice doubles the spacing.
SPACING_TOLERANCE = 0.04
MIN_SLICES = 8  # Fewer images of one geometry are a localiser or a fragment.


class InvalidStackError(Exception):
    """A stack that forms no volume. The message completes a sentence that starts with "It"."""


class StackLayout(NamedTuple):
    """A stack's frames in spatial order, and their LPS grid of (slices, rows, columns)."""

    frames: list[Frame]
    grid: VolumeGeometry


@dataclass(frozen=True, eq=False, repr=False)
class Stack:
    """A series, or one echo or image type of a series that has several."""

    frames: tuple[Frame, ...]
    name: str  # the series number, such as "7", or "7.2" if several stacks have that number
    localiser_count: int = 0  # of planning images in the same series, which `frames` omits

    @cached_property
    def header(self) -> SeriesHeader:
        """The header of the first frame that is not truncated."""
        return next((f for f in self.frames if f.pixel_offset is not None), self.frames[0]).header

    @property
    def key(self) -> str:
        """A hash that identifies the stack in any export. Records store it."""
        header = self.header
        return hash_text(repr((header.series_uid, header.image_type, round(header.te))), 16)

    @property
    def label(self) -> str:
        """The series number and description, for the terminal only: a description is free text."""
        return f"series {self.name} {self.header.identity.redact(self.header.description)}".strip()

    @property
    def acquisition_time(self) -> str:
        return min(frame.acquisition_time for frame in self.frames)

    @property
    def files(self) -> list[Path]:
        return list(dict.fromkeys(frame.path for frame in self.frames))

    @property
    def is_truncated(self) -> bool:
        return any(frame.pixel_offset is None for frame in self.frames)

    @cached_property
    def error(self) -> str | None:
        """The message of the InvalidStackError that `layout` raises, if it raises one."""
        try:
            self.layout  # noqa: B018
        except InvalidStackError as error:
            return str(error)
        return None

    @cached_property
    def layout(self) -> StackLayout:
        """The sorted frames and their grid. Raises InvalidStackError if they form no volume."""
        self._validate_frames()
        header = self.header
        try:
            slice_spacing, slice_indices = get_volume_positions(
                [f.position for f in self.frames], header.orientation, rtol=SPACING_TOLERANCE
            )
            if slice_spacing is None or slice_indices is None:
                raise InvalidStackError("lacks a slice, or its slices are unevenly spaced")
            frames = [self.frames[index] for index in np.argsort(slice_indices)]
            grid = VolumeGeometry.from_attributes(
                image_position=frames[0].position,
                image_orientation=_orthonormalize(header.orientation),
                rows=header.size[0],
                columns=header.size[1],
                pixel_spacing=header.pixel_spacing,
                spacing_between_slices=slice_spacing,
                number_of_frames=len(frames),
                coordinate_system="PATIENT",
            )
        except ValueError:
            raise InvalidStackError("has an invalid orientation or pixel spacing") from None
        return StackLayout(frames, grid)

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of pixels and geometry only, because each export rewrites other elements."""
        frames = sorted(self.frames, key=lambda frame: (frame.position, frame.instance))
        digest = hashlib.sha256(repr((self.header.orientation, self.header.pixel_spacing)).encode())
        digest.update(repr([(f.position, f.scaling, f.frame_index) for f in frames]).encode())
        for path, offset in {frame.path: frame.pixel_offset for frame in frames}.items():
            with path.open("rb") as file:
                file.seek(offset or 0)
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def _validate_frames(self) -> None:
        headers = {frame.header for frame in self.frames}
        if self.is_truncated:
            raise InvalidStackError("has a truncated file")
        if any(len(f.position) != 3 for f in self.frames) or any(
            (len(h.orientation), len(h.pixel_spacing)) != (6, 2) for h in headers
        ):
            raise InvalidStackError("lacks a slice's position, orientation or pixel spacing")
        if not all(_has_same_geometry(header, self.header) for header in headers):
            raise InvalidStackError("has slices of more than one orientation or size")
        if len(self.frames) * self.header.size[0] * self.header.size[1] > MAX_VOXELS:
            raise InvalidStackError(f"is over the limit of {MAX_VOXELS:,} voxels a volume")
        if _has_repeated_positions(self.frames):
            raise InvalidStackError("has several images at one position")


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """The stacks that share a PatientID and a StudyInstanceUID."""

    stacks: tuple[Stack, ...]

    @property
    def header(self) -> SeriesHeader:
        """The header of the first MR stack, or else of the first stack."""
        return max(self.stacks, key=lambda stack: stack.header.modality == "MR").header

    @cached_property
    def key(self) -> str:
        """A hash that identifies the study in a CSV cell."""
        return hash_text(repr(_get_study_identifiers(self.stacks[0].frames[0])), 8)

    @property
    def date(self) -> str:
        """YYYYMMDD, or an empty string."""
        digits = re.sub(r"\D", "", self.header.study_date)
        return digits if len(digits) == 8 else ""

    @property
    def time(self) -> str:
        """HHMMSS, padded with zeros."""
        return re.sub(r"\D", "", self.header.study_time)[:6].ljust(6, "0")


def group_into_studies(frames: Iterable[Frame]) -> list[Study]:
    """Return the studies that `frames` belong to, sorted by patient and time."""
    studies = []
    for study_frames in group_by(frames, _get_study_identifiers):
        series = group_by(study_frames, lambda f: (f.header.series_uid, f.header.image_type))
        parts = [part for group in series for part in _split_echoes(_remove_duplicates(group))]
        parts.sort(key=lambda part: _get_sort_key(part[0].header))
        stacks = []
        for numbered_parts in group_by(parts, lambda part: part[0].header.series_number):
            for part_number, part in enumerate(numbered_parts, 1):
                suffix = f".{part_number}" if len(numbered_parts) > 1 else ""
                slices = _remove_localisers(part)
                name = part[0].header.series_number + suffix
                stacks.append(Stack(tuple(slices), name, len(part) - len(slices)))
        studies.append(Study(tuple(stacks)))
    return sorted(studies, key=lambda s: (s.header.identity.id, s.date, s.time, s.key))


def group_by[T](items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Return the groups of `items` with equal `key`, in order of first occurrence."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _get_study_identifiers(frame: Frame) -> tuple[str, str]:
    return frame.header.identity.id, frame.header.study_uid


def _get_sort_key(header: SeriesHeader) -> tuple[Any, ...]:
    return float(header.series_number), header.series_uid, header.image_type, header.te


def _remove_duplicates(frames: list[Frame]) -> list[Frame]:
    """Keep one copy of each frame, even if the copies' UIDs differ. Prefer an untruncated copy."""
    groups = group_by(
        frames, lambda f: (f.instance, f.frame_index, f.position, f.acquisition_time, f.header.te)
    )
    return [min(copies, key=lambda frame: frame.pixel_offset is None) for copies in groups]


def _remove_localisers(frames: list[Frame]) -> list[Frame]:
    """Drop the few images whose geometry differs from that of the one stack among `frames`."""
    header_counts = Counter(frame.header for frame in frames)
    main_header = header_counts.most_common(1)[0][0]
    other_headers = {h for h in header_counts if not _has_same_geometry(h, main_header)}
    # A truncated file stays, because it may be a slice of the stack whose header is incomplete.
    slices = [f for f in frames if f.header not in other_headers or f.pixel_offset is None]
    return slices if len(frames) - len(slices) < MIN_SLICES <= len(slices) else frames


def _has_same_geometry(first: SeriesHeader, second: SeriesHeader) -> bool:
    values = [header.size + header.pixel_spacing + header.orientation for header in (first, second)]
    return len(values[0]) == len(values[1]) and np.ptp(values, axis=0).max() <= 1e-3


def _split_echoes(frames: list[Frame]) -> list[list[Frame]]:
    if _has_repeated_positions(frames):
        return group_by(frames, lambda frame: round(frame.header.te))
    return [frames]


def _has_repeated_positions(frames: Iterable[Frame]) -> bool:
    positions = [frame.position for frame in frames]
    return len(set(positions)) < len(positions)


def _orthonormalize(orientation: tuple[float, ...]) -> list[float]:
    """Return the orthonormal row and column directions that are nearest to rounded cosines."""
    left, lengths, right = np.linalg.svd(np.reshape(orientation, (2, 3)), full_matrices=False)
    if not np.allclose(lengths, 1, atol=0.01):
        raise ValueError("The direction cosines are not orthonormal.")
    return (left @ right).ravel().tolist()
