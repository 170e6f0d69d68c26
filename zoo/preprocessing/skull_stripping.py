"""Detect a skull, and fuse the sequences' brain probabilities into one brain mask."""

from collections.abc import Sequence

import numpy as np

from zoo.preprocessing.foreground import ForegroundCrop
from zoo.preprocessing.morphology import (
    binary_dilation,
    binary_erosion,
    compute_block_size,
    compute_depth,
    fill_enclosed,
)
from zoo_core.errors import CaseError
from zoo_core.images.placed import Placed
from zoo_core.scans.preparers import View

# The largest brain in the training set has 1.8 L, and a head has about twice that volume.
MIN_BRAIN_ML, MAX_BRAIN_ML = 600, 2200
MIN_HEAD_EXTENT_MM = 120
# A brain fills about half of its bounding box, and a slab of one up to 0.8.
MAX_BOX_FRACTION = 0.9
# `compute_bone_contrast` is at most 0.02 in skull-stripped scans, and about 0.1 in heads.
MAX_BONE_CONTRAST = 0.04
# The depth profile has this many layers of about 3 mm, and bone lies in the outer ones.
LAYER_COUNT, BONE_LAYER_COUNT = 8, 5
# Air is darker than this fraction of the intensity of bright tissue.
AIR_THRESHOLD = 0.12
FUSION_SPACING_MM = 2.5
# Below 0.5, because including some dura costs less than losing the tumour next to it.
BRAIN_THRESHOLD = 0.4


def detect_skull(crop: ForegroundCrop) -> str | None:
    """Return the evidence, as text, that a sequence is not skull-stripped, or None."""
    volume_ml = crop.volume_ml
    if volume_ml > MAX_BRAIN_ML:
        return f"{volume_ml / 1000:.1f} L of it is not background, which is more than any brain"
    is_head_sized = np.sort(crop.extent_mm)[1] >= MIN_HEAD_EXTENT_MM
    if is_head_sized and np.count_nonzero(crop.foreground) > MAX_BOX_FRACTION * crop.values.size:
        return "no background surrounds it"
    if compute_bone_contrast(crop, compute_block_size(volume_ml * 1000)) > MAX_BONE_CONTRAST:
        return "a bright layer like scalp surrounds it"
    return None


def compute_bone_contrast(crop: ForegroundCrop, layer_mm: float) -> float:
    """Return the deepest dip in intensity against depth, as a fraction of the intensity range.

    Bone is darker than both scalp and brain in every sequence, whereas the profile of a
    skull-stripped brain is monotonic. `layer_mm` is the step in depth.
    """
    indices = [
        np.arange(0, size, layer_mm / spacing).astype(int).clip(0, size - 1)
        for size, spacing in zip(crop.values.shape, crop.image.spacing, strict=True)
    ]
    values, foreground = crop.values[np.ix_(*indices)], crop.foreground[np.ix_(*indices)]
    if not foreground.any():
        return 0.0
    darkest, bright = np.percentile(values[foreground], (0.1, 95))
    values, intensity_range = np.where(foreground, values - darkest, 0), bright - darkest
    head = fill_enclosed(values > AIR_THRESHOLD * intensity_range, min_axis_count=2)
    # Where the array cuts through the head there is no anatomical surface.
    depth = compute_depth(head, LAYER_COUNT + 1, border_value=True)
    layer_count = min(int(depth.max()), LAYER_COUNT)
    if layer_count < 3 or intensity_range <= 0:
        return 0.0
    layers = (values[depth == index + 1] for index in range(layer_count))
    profile = np.array([np.percentile(layer, 25) for layer in layers if layer.size] or [0])
    outer_peak = np.maximum.accumulate(profile)
    inner_peak = np.maximum.accumulate(profile[::-1])[::-1]
    dips = np.minimum(outer_peak, inner_peak) - profile
    return float(dips[:BONE_LAYER_COUNT].max() / intensity_range)


def threshold_stripped_brain(crop: ForegroundCrop) -> Placed | None:
    """Return the brain probability of a stripped scan with a noisy background; None for a head."""
    image = crop.positive_image.downsample(FUSION_SPACING_MM)
    threshold = AIR_THRESHOLD * np.percentile(image.values, 99)
    brain = fill_enclosed(image.values > threshold)
    # In a head, a lower threshold adds much more tissue.
    is_isolated = fill_enclosed(image.values > threshold / 3).sum() < 1.15 * brain.sum()
    if not is_isolated or brain.sum() * FUSION_SPACING_MM**3 / 1000 >= MAX_BRAIN_ML:
        return None
    if compute_bone_contrast(crop, FUSION_SPACING_MM) > MAX_BONE_CONTRAST:
        return None
    interior = binary_erosion(brain, 5)
    if not interior.any():
        return None
    if np.median(image.values[brain & ~interior]) > 1.4 * np.median(image.values[interior]):
        return None  # The shell is bright, as the skull is in CT.
    # Surface voxels are only partly brain.
    return Placed(np.where(binary_erosion(brain), 1, brain * np.float32(0.6)), image.affine)


def reject_ct(view: View, name: str) -> None:
    """Raise `CaseError` if the skull is far brighter than the brain, which only CT shows."""
    values, brain = view.image.resample_to(view.brain), view.brain.values > 0.5
    brain_values = values[binary_erosion(brain, 2)]
    skull_values = values[binary_dilation(brain, 3) & ~binary_dilation(brain)]
    if brain_values.size and skull_values.size:
        low, high = np.percentile(brain_values, (5, 95))
        if np.median(skull_values) > high + (high - low):
            raise CaseError(f"{name} has a bright skull, as a CT has. Give an MR scan of the head.")


def fuse_brain_masks(heads: Sequence[View], stripped: Sequence[View], output: Placed) -> Placed:
    """Average the brain probabilities of registered sequences, and keep the largest component.

    Args:
        heads: The sequences that have a skull. Each counts only where it was scanned.
        stripped: The skull-stripped sequences. They count only where no head was scanned.
        output: The output grid.

    Returns:
        The boolean mask in its bounding box, with the voxels of `output`, which it may overhang.

    Raises:
        CaseError: If the volume is outside `MIN_BRAIN_ML` to `MAX_BRAIN_ML`.
    """
    from scipy import ndimage

    points = np.concatenate([view.brain.get_points_mm() for view in (*heads, *stripped)])
    probability = np.zeros((1, 1, 1), np.float32)
    if len(points):
        affine = output.get_isotropic_affine(FUSION_SPACING_MM)
        grid = Placed.from_points(points, affine, 2 * FUSION_SPACING_MM)
        probability, head_count = np.zeros((2, *grid.shape), np.float32)
        for view in heads:
            scanned = Placed(view.image.values > 0, view.image.affine).resample_to(grid)
            scanned = fill_enclosed(scanned, min_axis_count=2)
            probability += view.brain.resample_to(grid) * scanned
            head_count += scanned
        probability /= head_count.clip(1)
        for view in stripped:
            union = np.maximum(probability, view.brain.resample_to(grid))
            probability = np.where(head_count, probability, union)
    components, _ = ndimage.label(probability > BRAIN_THRESHOLD)
    sizes = np.bincount(components.ravel(), minlength=2)[1:]
    volume_ml = sizes.max() * FUSION_SPACING_MM**3 / 1000
    if not MIN_BRAIN_ML <= volume_ml <= MAX_BRAIN_ML:
        raise CaseError(
            f"No whole brain was found: the extracted volume is {volume_ml / 1000:.1f} L, and a "
            f"brain has {MIN_BRAIN_ML / 1000} to {MAX_BRAIN_ML / 1000} L. Check that the scans are "
            "of a whole head, and their voxel size, or give a brain mask with --brain-mask."
        )
    brain = ndimage.binary_fill_holes(components == sizes.argmax() + 1)
    probability[binary_erosion(brain)] = 1
    soft_mask = Placed(probability * binary_dilation(brain, 2), grid.affine)
    points = Placed(brain, grid.affine).get_points_mm()
    box = Placed.from_points(points, output.affine, FUSION_SPACING_MM)
    return Placed(soft_mask.resample_to(box) > BRAIN_THRESHOLD, box.affine)
