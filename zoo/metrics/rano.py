"""Bidimensional measurement of enhancing lesions, after RANO 2.0 (Wen et al. 2023)."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from contourpy import contour_generator
from scipy import ndimage

from zoo_core.images.geometry import compute_bounding_box
from zoo_core.images.overlap import Mask

MIN_MEASURABLE_MM = 10.0
MAX_TARGET_COUNT = 3
# The decrease from the baseline and the increase from the nadir that RANO treats as a change.
VOLUME_THRESHOLDS_PCT = (-65, 40)

# Solid enhancement is what remains after an erosion and a dilation within the mask. The erosion
# removes walls thinner than about 5 mm, and the larger dilation restores the corners of nodules.
EROSION_RADIUS_MM, DILATION_RADIUS_MM = 2.9, 4.1

CANDIDATE_SECTION_COUNT = 3
DIRECTION_COUNT = 90
LINES_PER_VOXEL = 4
PRODUCT_TOLERANCE = 0.02
# A chord that is tangent to a hole magnifies the staircase error of the contour several times.
# Therefore contours are low-pass filtered, and traced slightly inside the border of the mask.
CONTOUR_LEVEL = 0.53
CUTOFF_WAVELENGTH_VOXELS, MIN_HARMONIC_COUNT = 20, 6
MAX_STAIRCASE_VOXELS, MAX_SMOOTHING_VOXELS = 0.55, 0.3

_IN_PLANE_CONNECTIVITY = np.pad(np.ones((3, 3, 1)), ((0, 0), (0, 0), (1, 1)))


@dataclass(frozen=True)
class Diameters:
    """Two perpendicular diameters that cross within one slice."""

    longest_mm: float
    perpendicular_mm: float
    endpoints: np.ndarray  # (2 diameters, 2 endpoints, 3), in voxel indices

    @property
    def product_mm2(self) -> float:
        """The product of both diameters."""
        return self.longest_mm * self.perpendicular_mm


def is_measurable(diameters: Mapping[str, Any], slice_mm: float) -> bool:
    """Return True if both `diameters` are at least 10 mm, and at least twice `slice_mm`."""
    return diameters["perpendicular_mm"] >= max(MIN_MEASURABLE_MM, 2 * slice_mm)


def compute_product_mm2(diameters: Mapping[str, Any]) -> float:
    """Return the product of the `longest_mm` and the `perpendicular_mm` of `diameters`."""
    return round(diameters["longest_mm"] * diameters["perpendicular_mm"], 1)


def sum_target_products(products_mm2: Iterable[float]) -> float:
    """Return the sum of the `MAX_TARGET_COUNT` largest of `products_mm2`."""
    return round(sum(sorted(products_mm2, reverse=True)[:MAX_TARGET_COUNT], 0.0), 1)


def measure_solid_lesions(enhancing: Mask, core: Mask, voxel_axes: np.ndarray) -> list[Diameters]:
    """Measure each enhancing lesion on its solid cross-sections that have an adjacent slice.

    Solid enhancement is one lesion if it is connected both by enhancement and by solid tumour
    core. A ring around necrosis is therefore one lesion, and two nodules on a thin rim are two.

    Args:
        enhancing: An (X, Y, Z) mask whose last axis is the slice axis.
        core: The tumour core on the same grid, which includes `enhancing`.
        voxel_axes: A (3, 3) matrix whose columns are the edges of a voxel, in mm.

    Returns:
        The diameters of each lesion, in descending order of their product.
    """
    if not enhancing.any():
        return []
    box = compute_bounding_box(core)
    enhancing, core = np.pad(enhancing[box], 1), np.pad(core[box], 1)
    origin = np.array([axis.start - 1 for axis in box])
    spacing = np.linalg.norm(voxel_axes, axis=0)
    eroded, solid = _compute_opening(enhancing, spacing)
    interior = eroded & (np.roll(enhancing, 1, axis=2) | np.roll(enhancing, -1, axis=2))
    if not interior.any():
        return []
    section_labels, _ = ndimage.label(solid, _IN_PLANE_CONNECTIVITY)
    section_areas = np.bincount(section_labels[solid])
    section_boxes = ndimage.find_objects(section_labels)

    def measure_section(label: int) -> Diameters:
        section_box = section_boxes[label - 1]
        offset = origin + [axis.start for axis in section_box]
        return measure_diameters(section_labels[section_box][..., 0] == label, voxel_axes, offset)

    # The next arrays have one element for each interior voxel.
    lesion_ids = _label_components(solid)[interior]
    if lesion_ids.min() < lesion_ids.max():  # Only several solid parts need the core's opening.
        core_labels = _label_components(_compute_opening(core, spacing)[1])[interior]
        lesion_ids = _label_components(enhancing)[interior] * (core_labels.max() + 1) + core_labels
    voxel_sections = section_labels[interior]
    lesions = []
    for lesion_id in np.unique(lesion_ids):
        labels, interior_areas = np.unique(
            voxel_sections[lesion_ids == lesion_id], return_counts=True
        )
        # The largest sections of a ring may be narrow, so those with most interior are tried too.
        largest = np.argsort(-section_areas[labels])[:CANDIDATE_SECTION_COUNT]
        widest = np.argsort(-interior_areas)[:CANDIDATE_SECTION_COUNT]
        measured = map(measure_section, labels[np.union1d(largest, widest)].tolist())
        lesions.append(max(measured, key=lambda diameters: diameters.product_mm2))
    return sorted(lesions, key=lambda diameters: -diameters.product_mm2)


def measure_diameters(section: Mask, voxel_axes: np.ndarray, offset: np.ndarray) -> Diameters:
    """Return the two perpendicular, crossing chords of a cross-section with the largest product.

    In each direction, the longest chord is paired with the longest that crosses it. The largest
    product is more repeatable than the pair of the longest chord of all.

    Args:
        section: A non-empty (X, Y) mask. No chord passes through its holes.
        voxel_axes: A (3, 3) matrix whose columns are the edges of a voxel, in mm.
        offset: The 3D index of the first voxel of `section`.
    """
    plane_to_mm = np.linalg.cholesky(voxel_axes[:, :2].T @ voxel_axes[:, :2]).T
    line_spacing_mm = np.linalg.norm(plane_to_mm, axis=0).min() / LINES_PER_VOXEL
    chords = _find_chords(_trace_contours(section) @ plane_to_mm.T, line_spacing_mm)
    pairs = []
    for direction, candidates in enumerate(chords):
        longest = candidates[_compute_lengths(candidates).argmax()]
        normals = chords[(direction + DIRECTION_COUNT // 2) % DIRECTION_COUNT]
        pairs.append([longest, _find_longest_crossing_chord(longest, normals)])
    lengths = _compute_lengths(np.array(pairs))
    products = lengths.prod(axis=1)
    # The product of an ellipse hardly varies with the direction, so the longest chord breaks ties.
    is_tied = products >= (1 - PRODUCT_TOLERANCE) * products.max()
    best = np.where(is_tied, lengths.max(axis=1), 0).argmax()
    order = np.argsort(-lengths[best])
    in_plane = np.array(pairs[best])[order] @ np.linalg.inv(plane_to_mm).T
    endpoints = np.pad(in_plane, ((0, 0), (0, 0), (0, 1)))
    longest_mm, perpendicular_mm = lengths[best][order].tolist()
    return Diameters(longest_mm, perpendicular_mm, endpoints + offset)


def _compute_opening(mask: Mask, spacing: np.ndarray) -> tuple[Mask, Mask]:
    """Return the erosion of `mask`, and the solid part that its dilation restores."""
    eroded = ndimage.binary_erosion(mask, _make_ball(EROSION_RADIUS_MM, spacing), mask=mask)
    solid = ndimage.binary_dilation(eroded, _make_ball(DILATION_RADIUS_MM, spacing), mask=mask)
    return eroded, solid


def _label_components(mask: Mask) -> np.ndarray:
    return ndimage.label(mask, np.ones((3, 3, 3)))[0]


def _make_ball(radius_mm: float, spacing: np.ndarray) -> Mask:
    """Return a spherical structuring element for voxels of `spacing` mm."""
    half_shape = (radius_mm / spacing).astype(int)
    offsets = np.moveaxis(np.indices((2 * half_shape + 1).tolist()), 0, -1) - half_shape
    return np.linalg.norm(offsets * spacing, axis=-1) <= radius_mm


def _compute_lengths(chords: np.ndarray) -> np.ndarray:
    return np.hypot(chords[..., 1, 0] - chords[..., 0, 0], chords[..., 1, 1] - chords[..., 0, 1])


def _find_longest_crossing_chord(chord: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return the longest of (n, 2, 2) `candidates`, all normal to `chord`, that intersects it."""
    tangent = chord[1] - chord[0]
    normal = np.array([-tangent[1], tangent[0]])
    starts, ends = candidates[:, 0] - chord[0], candidates[:, 1] - chord[0]
    position, are_ends_opposite = starts @ tangent, (starts @ normal) * (ends @ normal) <= 0
    crosses = (position >= 0) & (position <= tangent @ tangent) & are_ends_opposite
    return candidates[np.where(crosses, _compute_lengths(candidates), 0).argmax()]


def _trace_contours(section: Mask) -> np.ndarray:
    """Return the border of a 2D mask, holes included, as (edges, 2 endpoints, 2) in voxels."""
    generator = contour_generator(z=np.pad(section, 1).T.astype(float), line_type="Separate")
    contours = [
        _smooth_contour(np.asarray(line)[:-1] - 1) for line in generator.lines(CONTOUR_LEVEL)
    ]
    return np.concatenate([np.stack([line, np.roll(line, 1, 0)], axis=1) for line in contours])


def _smooth_contour(contour: np.ndarray) -> np.ndarray:
    """Low-pass filter a closed (n, 2) contour. Unlike a Gaussian filter, this keeps its size."""
    spectrum = np.fft.rfft(contour, axis=0)
    cutoff = max(len(contour) / CUTOFF_WAVELENGTH_VOXELS, MIN_HARMONIC_COUNT)
    while True:
        attenuation = 1 + (np.arange(len(spectrum))[:, None] / cutoff) ** 6
        displacement = np.fft.irfft(spectrum / attenuation, len(contour), axis=0) - contour
        # A larger displacement removes real shape, not staircase error, so the cutoff must rise.
        if np.abs(displacement).max() <= MAX_STAIRCASE_VOXELS:
            return contour + displacement.clip(-MAX_SMOOTHING_VOXELS, MAX_SMOOTHING_VOXELS)
        cutoff *= 1.5


def _find_chords(edges: np.ndarray, line_spacing: float) -> list[np.ndarray]:
    """Intersect closed contours with parallel scan lines, in each of `DIRECTION_COUNT` directions.

    Args:
        edges: The (n, 2 endpoints, 2) edges of the contours.
        line_spacing: The distance between scan lines, in the unit of `edges`.

    Returns:
        For each direction, the (m, 2 endpoints, 2) segments of its lines inside the contours.
    """
    angles = np.arange(DIRECTION_COUNT) * np.pi / DIRECTION_COUNT
    tangents = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    normals = tangents[:, ::-1] * [-1, 1]
    # Project each endpoint along (u) and across (v) each direction: (2, directions × edges).
    # A matrix product might round a vertex differently in its two edges.
    x, y = edges.T[:, :, None]
    (u0, u1), (v0, v1) = (
        (x * axes[:, :1] + y * axes[:, 1:]).reshape(2, -1) for axes in (tangents, normals)
    )
    line_stop = np.ceil(np.maximum(v0, v1) / line_spacing)
    line_counts = (line_stop - np.ceil(np.minimum(v0, v1) / line_spacing)).astype(int)
    # The next arrays have one element for each intersection of an edge with a scan line.
    edge = np.repeat(np.arange(len(line_counts)), line_counts)
    direction = edge // len(edges)
    line = line_stop[edge] + np.arange(len(edge)) - np.cumsum(line_counts)[edge]
    v = line * line_spacing
    u = u0[edge] + (v - v0[edge]) / (v1 - v0)[edge] * (u1 - u0)[edge]
    # Sorted along each line, the intersections alternate between entry and exit.
    sort_key = (direction * (np.ptp(line) + 1) + line) * (np.ptp(u) + 1) + u
    pairs = np.argsort(sort_key).reshape(-1, 2)
    chords = (u[:, None] * tangents[direction] + v[:, None] * normals[direction])[pairs]
    starts = np.searchsorted(direction[pairs[:, 0]], np.arange(DIRECTION_COUNT + 1))
    return [chords[start:stop] for start, stop in pairwise(starts)]
