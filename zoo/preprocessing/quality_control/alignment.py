"""Measure how well the sequences of a downsampled scan are aligned."""

from functools import cached_property
from itertools import combinations

import numpy as np

from zoo.preprocessing.morphology import binary_erosion
from zoo.preprocessing.quality_control.features import MIN_BLOCK_COUNT, DownsampledScan

MIN_OVERLAP, SHARED_MASK_OVERLAP = 0.88, 0.995
# Edge similarity is about 0.47 in a registered case.
GOOD_SIMILARITY, DOUBTFUL_SIMILARITY, MIN_SIMILARITY = 0.35, 0.16, 0.1
# The estimate of motion is about a third too high. Public datasets reach 2.4 mm, and a true shift
# of 3 mm gives 3 to 4.5 mm.
DOUBTFUL_MOTION_MM, MAX_MOTION_MM = 2.45, 2.6
# Foreground masks that differ suggest unregistered sequences, so less motion is then doubtful.
DOUBTFUL_MOTION_SEPARATE_MASKS_MM = 0.8
MAX_SHIFT_MM = 5.0

MIRRORED, DIFFERENT_ANATOMY = "one is a mirror image of the other", "their anatomy does not match"

IndexPair = tuple[int, int]


class AlignmentMetrics:
    """Pairwise alignment of the N sequences of `scan`.

    Attributes:
        edges: (N, 6, X, Y, Z) results of `compute_edge_field`.
        overlap: (N, N) overlap coefficients of the foreground masks.
        similarity: (N, N) edge similarity: 1 for identical edges, and 0 for unrelated ones.
        is_measurable: False for a single sequence, or a slab too thin to have an interior.
    """

    def __init__(self, scan: DownsampledScan) -> None:
        self.scan = scan
        self.edges = np.stack([*map(compute_edge_field, scan.values, scan.foreground, strict=True)])
        self.overlap = compute_mask_overlap(scan.foreground)
        self.similarity = np.einsum("icxyz,jcxyz->ij", self.edges, self.edges)
        self.is_measurable = bool(
            len(self.edges) > 1
            and scan.foreground.sum(axis=(1, 2, 3)).max() >= MIN_BLOCK_COUNT
            and self.similarity.diagonal().all()
        )

    def is_better_than(self, other: AlignmentMetrics) -> bool:
        """Return True if the mean edge similarity exceeds that of `other`."""
        return self.is_measurable and self.similarity.mean() > other.similarity.mean()

    @cached_property
    def motion_mm(self) -> np.ndarray:
        """(N, N) estimates of the displacement between sequences. They saturate near one block."""
        motion = np.zeros_like(self.similarity)
        for i, j in combinations(range(len(motion)), 2):
            blocks = estimate_motion(self.edges[i], self.edges[j])
            motion[i, j] = motion[j, i] = blocks * self.scan.block_mm
        return motion

    @property
    def has_shared_mask(self) -> bool:
        """Whether one mask has skull-stripped all sequences."""
        return bool(self.overlap[find_weakest_link(self.overlap)] >= SHARED_MASK_OVERLAP)

    @property
    def is_doubtful(self) -> bool:
        """Whether registration might improve the alignment."""
        if not self.is_measurable:
            return False
        limit_mm = DOUBTFUL_MOTION_MM if self.has_shared_mask else DOUBTFUL_MOTION_SEPARATE_MASKS_MM
        return bool(
            self.overlap[find_weakest_link(self.overlap)] < MIN_OVERLAP
            or self.similarity[find_weakest_link(self.similarity)] < DOUBTFUL_SIMILARITY
            or self.motion_mm[find_weakest_link(-self.motion_mm)] > limit_mm
        )

    def find_misalignment(self) -> tuple[IndexPair, str] | None:
        """Return the indices of two clearly misaligned sequences and the evidence, or None."""
        if not self.is_measurable:
            return None
        pair = find_weakest_link(self.overlap)
        if self.overlap[pair] < MIN_OVERLAP:
            return pair, f"their outlines overlap by only {self.overlap[pair]:.0%}"
        pair = find_weakest_link(self.similarity)
        if self.similarity[pair] < GOOD_SIMILARITY and (evidence := self._diagnose_pair(*pair)):
            return pair, evidence
        pair = find_weakest_link(-self.motion_mm)
        if self.motion_mm[pair] > MAX_MOTION_MM:
            return pair, "one has moved by about 3 mm"
        return None

    def _diagnose_pair(self, i: int, j: int) -> str | None:
        """Return the misalignment that explains the low similarity of `i` and `j`, or None."""
        # Blur lowers the similarity too, so only a shift or flip that raises it greatly is proof.
        scan, threshold = self.scan, max(1.5 * self.similarity[i, j], 0.2)
        best_similarity, shift_blocks = find_best_shift(self.edges[i], self.edges[j])
        if best_similarity > threshold and shift_blocks * scan.block_mm > MAX_SHIFT_MM:
            return f"one is shifted by about {shift_blocks * scan.block_mm:.0f} mm"
        for axis in range(3):
            values, mask = np.flip(scan.values[j], axis), np.flip(scan.foreground[j], axis)
            similarity, _ = find_best_shift(self.edges[i], compute_edge_field(values, mask))
            if similarity > max(threshold, best_similarity):
                return MIRRORED
        return DIFFERENT_ANATOMY if self.similarity[i, j] < MIN_SIMILARITY else None


def find_weakest_link(similarity: np.ndarray) -> IndexPair:
    """Return the weakest edge of the maximum spanning tree of an (N, N) `similarity` matrix.

    T1 and FLAIR can be dissimilar although aligned, so a chain of similar sequences suffices.
    """
    indices = range(len(similarity))
    strongest_links = []
    for size in range(1, len(similarity) // 2 + 1):
        for group in combinations(indices, size):
            crossing = [(i, j) for i in group for j in indices if j not in group]
            strongest_links.append(max(crossing, key=lambda pair: similarity[pair]))
    return min(strongest_links, key=lambda pair: similarity[pair])


def compute_edge_field(values: np.ndarray, foreground: np.ndarray) -> np.ndarray:
    """Return the outer products of the normalised gradient, as a (6, X, Y, Z) unit vector.

    The products do not depend on the gradient's sign, so the dot product of two fields compares
    sequences of any contrast. The surface is excluded, since all sequences may share one mask.
    """
    interior = binary_erosion(foreground, 2)
    indices, flat = np.flatnonzero(interior), values.ravel()
    field = np.zeros((6, interior.size), np.float32)
    if indices.size:
        strides = (interior[0].size, interior.shape[2], 1)
        gradient = np.stack([flat[indices + stride] - flat[indices - stride] for stride in strides])
        energy = (gradient**2).sum(axis=0)
        gradient /= np.sqrt(energy + energy.mean() + 1e-12)
        products = gradient[[0, 1, 2, 0, 0, 1]] * gradient[[0, 1, 2, 1, 2, 2]]
        products -= products.mean(axis=1, keepdims=True)
        field[:, indices] = products / (np.sqrt((products**2).sum()) + 1e-12)
    return field.reshape(6, *interior.shape)


def find_best_shift(first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
    """Return the peak cross-correlation of two edge fields, and that shift's length in blocks."""
    axes, shape = (1, 2, 3), np.array(first.shape[1:])
    spectrum = np.fft.rfftn(first, axes=axes) * np.fft.rfftn(second, axes=axes).conj()
    correlation = np.fft.irfftn(spectrum.sum(axis=0), first.shape[1:], axes=(0, 1, 2))
    peak = np.array(np.unravel_index(correlation.argmax(), correlation.shape))
    return float(correlation.max()), float(np.linalg.norm(np.minimum(peak, shape - peak)))


def compute_mask_overlap(masks: np.ndarray) -> np.ndarray:
    """Return the (N, N) intersection over the smaller mask, so a partial field of view gives 1."""
    overlap = np.ones((len(masks), len(masks)))
    for (i, first), (j, second) in combinations(enumerate(masks), 2):
        smaller_size = max(min(first.sum(), second.sum()), 1)
        overlap[i, j] = overlap[j, i] = (first & second).sum() / smaller_size
    return overlap


def estimate_motion(first: np.ndarray, second: np.ndarray) -> float:
    """Return the mean displacement, in blocks, of a small rigid motion between two edge fields.

    In each octant, a Gaussian is fitted to the similarity at shifts of -1, 0 and 1 block, and its
    peak is the local shift. A translation and a rotation are then fitted to the eight shifts.
    """
    weights = np.abs(first[0] * second[0])
    if not weights.any():
        return 0.0
    octant_starts = []
    for axis in range(3):
        cumulative = weights.sum(tuple(other for other in range(3) if other != axis)).cumsum()
        octant_starts.append([0, max(int(np.searchsorted(cumulative, cumulative[-1] / 2)), 1)])

    def compute_log_similarity(offset: int) -> np.ndarray:
        # The fields are zero near the array's faces, so rolling the flat array wraps nothing.
        shifted = np.roll(second.reshape(6, -1), offset, 1).reshape(first.shape)
        similarity = np.einsum("cxyz,cxyz->xyz", first, shifted)
        for axis, starts in enumerate(octant_starts):
            similarity = np.add.reduceat(similarity, starts, axis)
        return np.log(similarity.ravel().clip(1e-3))

    centre, shifts = compute_log_similarity(0), np.zeros((8, 3))
    for axis, stride in enumerate((weights[0].size, weights.shape[2], 1)):
        before, after = compute_log_similarity(-stride), compute_log_similarity(stride)
        shifts[:, axis] = (after - before) / 2 / (2 * centre - before - after).clip(0.2)
    shifts = shifts.clip(-1.5, 1.5)
    corners = np.argwhere(np.ones((2, 2, 2))) * 2 - 1
    rotation = np.cross(corners, shifts).mean(0) / 2
    return float(np.linalg.norm(shifts.mean(0) + np.cross(rotation, corners), axis=1).mean())
