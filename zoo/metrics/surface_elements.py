"""The surface area of a mask at each voxel corner, by marching cubes.

A corner touches a block of 2×2×2 voxels. Its code has one bit for each of these voxels, and the
code determines the surface element within the block.
"""

from collections.abc import Iterator
from functools import cache
from itertools import product
from math import dist

import numpy as np
from numpy.typing import NDArray

from zoo_core.images.overlap import Mask

Point = tuple[float, ...]
Triangle = tuple[Point, Point, Point]

# The voxel offset of each bit of a code, lowest bit first.
BLOCK_OFFSETS = [offset[::-1] for offset in product((0, 1), repeat=3)]


def compute_corner_codes(mask: Mask) -> NDArray[np.uint8]:
    """Return the (X+1, Y+1, Z+1) codes of an (X, Y, Z) mask: 0 is outside, and 255 is inside."""
    codes = np.pad(mask, 1).view(np.uint8)
    codes = codes[:-1] + codes[1:] * 2
    codes = codes[:, :-1] + codes[:, 1:] * 4
    return codes[:, :, :-1] + codes[:, :, 1:] * 16


def compute_element_areas(spacing: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the surface area in mm² of each of the 256 codes, for voxels of `spacing` mm."""
    codes, triangles = _build_triangle_table()
    areas = _compute_triangle_areas(triangles * spacing)
    return np.bincount(codes, areas, minlength=256).astype(float)


@cache
def _build_triangle_table() -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Return the code (n,) and the vertices (n, 3, 3) of every triangle of every code."""
    rows = [(code, triangle) for code in range(256) for triangle in _triangulate_code(code)]
    return np.array([code for code, _ in rows]), np.array([triangle for _, triangle in rows])


def _triangulate_code(code: int) -> Iterator[Triangle]:
    """Yield the triangles of the surface element of one corner `code`."""
    # The surface encloses each 6-connected component of the minority class of the block.
    minority = code if code.bit_count() <= 4 else ~code
    remaining = {voxel for bit, voxel in enumerate(BLOCK_OFFSETS) if minority >> bit & 1}
    while remaining:
        component = {remaining.pop()}
        while adjacent := {a for a in remaining for b in component if dist(a, b) == 1}:
            component |= adjacent
            remaining -= adjacent
        # A non-planar polygon has several triangulations. The one with the largest area
        # reproduces DeepMind's surface-distance, which the BraTS scorer uses.
        triangulations = list(_iter_triangulations(_trace_polygon(component)))
        areas = _compute_triangle_areas(np.array(triangulations)).sum(axis=-1)
        yield from triangulations[areas.argmax()]


def _trace_polygon(component: set[tuple[int, ...]]) -> list[Point]:
    """Return the midpoints between `component` and its neighbours, in cyclic order."""
    midpoints = [
        tuple((a + b) / 2 for a, b in zip(inside, outside, strict=True))
        for inside, outside in product(component, set(BLOCK_OFFSETS) - component)
        if dist(inside, outside) == 1
    ]
    polygon = [midpoints.pop()]
    while midpoints:
        polygon.append(next(point for point in midpoints if _is_on_same_face(point, polygon[-1])))
        midpoints.remove(polygon[-1])
    return polygon


def _is_on_same_face(first: Point, second: Point) -> bool:
    return any(a == b and a != 0.5 for a, b in zip(first, second, strict=True))


def _iter_triangulations(polygon: list[Point]) -> Iterator[list[Triangle]]:
    """Yield every triangulation of `polygon`. Under three vertices, the only one is empty."""
    if len(polygon) < 3:
        yield []
    for apex in range(1, len(polygon) - 1):
        halves = _iter_triangulations(polygon[: apex + 1]), _iter_triangulations(polygon[apex:])
        for left, right in product(*halves):
            yield [*left, *right, (polygon[0], polygon[apex], polygon[-1])]


def _compute_triangle_areas(triangles: NDArray[np.float64]) -> NDArray[np.float64]:
    a, b, c = np.moveaxis(triangles, -2, 0)
    return np.linalg.norm(np.cross(b - a, c - a), axis=-1) / 2
