"""Decide which T1-weighted stacks of a study were acquired after the contrast agent."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import nibabel as nib
import numpy as np
from scipy import ndimage

from zoo_clinical.formats.dicom.decoding import decode_stack
from zoo_clinical.formats.dicom.stacks import Stack
from zoo_clinical.preprocessing.registration import RigidRegistration
from zoo_core.cases.sequence_names import parse_sequence_name
from zoo_core.errors import CaseError
from zoo_core.images.placed import Placed
from zoo_core.scans.enhancement import MIN_ENHANCEMENT_SCORE, compare_enhancement
from zoo_core.scans.preparers import Registration, View

# The `measure_enhancement` of a T1 that counts as enhanced without a comparison: if the contrast
# tag is set, and if it is not.
MIN_ENHANCEMENT, STANDALONE_ENHANCEMENT = 0.3, 0.5
MIN_ENHANCEMENT_RATIO = 1.25  # between two such values, to confirm enhancement without registration
_UNLIKE_PAIR_WEIGHT = 0.25  # Vessels differ between pulse sequences even without contrast.
_MAX_PAIR_DISTANCE = 3  # in time order. It keeps the number of comparisons linear.


class ContrastSplit(NamedTuple):
    """The T1-weighted stacks of a study, by contrast state."""

    pre_contrast: list[Stack]
    post_contrast: list[Stack]
    used_voxels: bool  # False if the headers alone gave this result


def split_by_contrast(stacks: Sequence[Stack]) -> ContrastSplit:
    """Split T1-weighted `stacks`, given in order of series number.

    The voxels are read, and outrank the headers, unless the headers describe a single T1, or
    pre-contrast series followed by post-contrast series.

    Raises:
        CaseError: If a stack cannot be decoded, or if the voxels contradict the time order.
    """
    if all(stack.acquisition_time for stack in stacks):
        stacks = sorted(stacks, key=lambda stack: stack.acquisition_time)
    stated = _get_stated_states(stacks)
    states = [bool(state) for state in stated]
    is_usual_order = states == sorted(states) and len(set(states)) == min(len(stacks), 2)
    if None in stated or not is_usual_order:
        states = _infer_states(stacks, stated)
    post_contrast = [stack for stack, state in zip(stacks, states, strict=True) if state]
    pre_contrast = [stack for stack in stacks if stack not in post_contrast]
    return ContrastSplit(pre_contrast, post_contrast, used_voxels=states != stated)


def get_slice_stride(slice_spacing_mm: float, slice_count: int) -> int:
    """Return the stride that reads a slice every 5 mm, and at least 24 slices."""
    return max(min(int(5 / slice_spacing_mm), slice_count // 24), 1)


def measure_enhancement(voxels: np.ndarray, spacing: np.ndarray) -> float:
    """Return how far the brain's 99.9th percentile exceeds white matter, as a fraction of that.

    It is about 0.1 without a contrast agent. `voxels` is a 3D T1, and `spacing` is in millimetres.
    """
    brain, local_mean = _estimate_brain(voxels, spacing)
    if not brain.any():
        return 0.0
    white_matter, brightest = np.percentile(voxels[brain] / local_mean[brain], [80, 99.9])
    return float(brightest / white_matter - 1)


def _get_stated_states(stacks: Sequence[Stack]) -> list[bool | None]:
    """Return the contrast state that the headers give each of the time-ordered `stacks`."""
    states = [parse_sequence_name(stack.header.description).contrast for stack in stacks]
    # Some scanners set the contrast tag on every series of a study that had an injection.
    if False in states or not all(stack.header.has_contrast_tag for stack in stacks):
        for index, stack in enumerate(stacks):
            if states[index] is None and stack.header.has_contrast_tag:
                states[index] = True
    # The agent stays for an hour, so a known state carries over to later or earlier series.
    for index, state in enumerate(states):
        if state is None and True in states[:index]:
            states[index] = True
        elif state is None and False in states[index:]:
            states[index] = False
    return states


def _infer_states(stacks: Sequence[Stack], stated: list[bool | None]) -> list[bool]:
    """Return whether each of the time-ordered `stacks` is post-contrast, from its voxels."""
    # Registration is slow, so the usual case is tried first: there is one obvious split to confirm.
    split_index = stated.index(True) if True in stated else 0
    if len(stacks) == 2:
        split_index = 1
    if split_index:
        levels = [_measure_stack(stack) for stack in stacks]
        threshold = max(MIN_ENHANCEMENT_RATIO * max(levels[:split_index]), MIN_ENHANCEMENT)
        if min(levels[split_index:]) >= threshold:
            return [index >= split_index for index in range(len(stacks))]

    scores = _score_pairs(stacks) if len(stacks) > 1 else {}
    if rise_index := _find_step(stacks, scores):
        return [index >= rise_index for index in range(len(stacks))]

    fall_index = _find_step(stacks, {pair: -score for pair, score in scores.items()})
    if fall_index and stated == [index < fall_index for index in range(len(stacks))]:
        return [bool(state) for state in stated]  # Only the series numbers were out of order.
    headers = [stack.header for stack in stacks]
    protocols = {(h.description, round(h.tr, -2), round(h.te)) for h in headers}
    has_tags = all(header.has_contrast_tag for header in headers)
    # A protocol is normally repeated after the injection, so the repeat should have enhanced.
    is_unexplained_repeat = len(protocols) < len(stacks) and True not in stated and not has_tags
    if fall_index or is_unexplained_repeat:
        raise CaseError(
            f"Cannot tell which of the T1 series {', '.join(stack.name for stack in stacks)} came "
            "after the contrast agent: time order and voxels disagree, as the later ones do not "
            "enhance. Name the series in a CSV (`zoo check --csv` writes one)."
        )
    is_enhanced = False
    if None in stated:
        threshold = MIN_ENHANCEMENT if has_tags else STANDALONE_ENHANCEMENT
        is_enhanced = all(_measure_stack(stack) >= threshold for stack in stacks)
    return [is_enhanced if state is None else state for state in stated]


def _score_pairs(stacks: Sequence[Stack]) -> dict[tuple[int, int], float]:
    """Return `compare_enhancement` by (earlier index, later index), for nearby stacks."""
    views: dict[int, View] = {}
    for index, stack in enumerate(stacks):
        if view := _load_view(stack):
            views[index] = _align_view(view, views[min(views)]) if views else view
    return {
        (earlier, later): compare_enhancement(views[earlier], views[later], _IdentityRegistration())
        for earlier, later in combinations(views, 2)
        if later - earlier <= _MAX_PAIR_DISTANCE
    }


def _find_step(stacks: Sequence[Stack], scores: Mapping[tuple[int, int], float]) -> int | None:
    """Return the index of the first enhanced stack, or None if `scores` show no enhancement.

    Each pair that spans an index votes for it with a high score, and against it with a low one.
    """
    votes, is_spanned = np.zeros(len(stacks)), np.zeros(len(stacks), bool)
    for (earlier, later), score in scores.items():
        is_alike = stacks[earlier].header.technique == stacks[later].header.technique
        vote = np.clip(2 * score / MIN_ENHANCEMENT_SCORE - 1, -1, 1)
        votes[earlier + 1 : later + 1] += vote if is_alike else _UNLIKE_PAIR_WEIGHT * vote
        is_spanned[earlier + 1 : later + 1] |= score >= MIN_ENHANCEMENT_SCORE
    index = int(votes.argmax())
    return index if is_spanned[index] else None


class _IdentityRegistration(Registration):
    """The registration of two views that are already aligned."""

    def __call__(self, fixed: View, moving: View) -> np.ndarray:
        return np.eye(4)


def _align_view(moving: View, fixed: View) -> View:
    transform = np.linalg.inv(RigidRegistration()(fixed, moving))
    return View(moving.image.apply_transform(transform), moving.brain.apply_transform(transform))


def _load_view(stack: Stack) -> View | None:
    """Return the image of `stack` and its approximate brain mask, or None if it has no brain."""
    volume = decode_stack(stack, f"The T1 series {stack.name}")
    image = Placed.from_grid(volume.read_values().astype(np.float32).clip(0), volume)
    brain = _estimate_brain(image.values, image.spacing)[0]
    return View(image, Placed(brain, image.affine).downsample(3)) if brain.any() else None


def _measure_stack(stack: Stack) -> float:
    stride = get_slice_stride(stack.layout.grid.spacing[0], len(stack.frames))
    volume = decode_stack(stack, f"The T1 series {stack.name}", stride)
    return measure_enhancement(volume.read_values(), nib.affines.voxel_sizes(volume.affine))


def _estimate_brain(voxels: np.ndarray, spacing: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return an approximate brain mask and the local mean of brain tissue, shaped like `voxels`.

    Scalp fat is as bright as vessels, so it must be excluded. The brain is the largest solid
    component of medium intensity, after a morphological closing of its sulci and fissures.
    """
    sample = voxels[::2, ::2]
    foreground_count = np.count_nonzero(sample > 0.2 * np.percentile(sample, 98))
    head_litres = 4e-6 * np.prod(spacing) * foreground_count
    spacing = spacing / np.clip(head_litres, 0.001, 1) ** (1 / 3)  # Scale a small head up to 1 L.
    strides = np.maximum(np.round(2 / spacing), 1).astype(int)
    coarse = voxels[:: strides[0], :: strides[1], :: strides[2]].astype(np.float32)

    def get_kernel_size(width_mm: float) -> np.ndarray:
        return 2 * np.round(width_mm / 2 / (spacing * strides)).astype(int) + 1

    def smooth(values: np.ndarray, width_mm: float) -> np.ndarray:
        return ndimage.uniform_filter(values.astype(np.float32), get_kernel_size(width_mm))

    smoothed = smooth(coarse, 4)
    is_foreground = smoothed > 0.2 * np.percentile(smoothed, 98)
    interior = ndimage.minimum_filter(is_foreground, get_kernel_size(16))
    median = np.median(smoothed[interior]) if interior.any() else 0
    is_medium = (coarse > 0.6 * median) & (coarse < 1.45 * median)
    components, component_count = ndimage.label(smooth(is_medium, 12) > 0.92)
    if component_count == 0:
        return np.zeros(voxels.shape, bool), voxels
    tissue = components == np.bincount(components[components > 0]).argmax()
    is_skull_stripped = head_litres < 2 and np.mean(coarse[coarse != 0] < 0.3 * median) < 0.03
    if is_skull_stripped:
        brain = ndimage.minimum_filter(coarse != 0, get_kernel_size(8))
    else:
        dilated = ndimage.binary_fill_holes(ndimage.maximum_filter(tissue, get_kernel_size(16)))
        brain = ndimage.minimum_filter(dilated, get_kernel_size(16))
    # The local mean corrects for surface coils, which brighten the periphery.
    local_mean = smooth(coarse * tissue, 40) / smooth(tissue, 40).clip(1e-3)
    brain = tissue | (brain & (local_mean > 0.3 * median))
    upsample = np.ix_(*(np.arange(size) // strides[axis] for axis, size in enumerate(voxels.shape)))
    return brain[upsample], local_mean[upsample]
