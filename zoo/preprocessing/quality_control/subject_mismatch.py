"""Detect a registered sequence that is mirrored or belongs to another patient."""

import numpy as np

from zoo.preprocessing.foreground import shift_to_positive
from zoo.preprocessing.morphology import compute_block_size
from zoo.preprocessing.quality_control.alignment import (
    DIFFERENT_ANATOMY,
    MIRRORED,
    AlignmentMetrics,
    IndexPair,
    find_weakest_link,
)
from zoo.preprocessing.quality_control.features import downsample_scan
from zoo_core.images.placed import Placed
from zoo_core.scans.preparers import Registration, View

# No sequence of another patient, and no mirrored one, has reached this edge similarity.
SAME_SUBJECT_SIMILARITY = 0.33
# A sequence must beat its mirror image by this much. A correct one does so by at least 0.13.
MIN_SIMILARITY_MARGIN = 0.08


def detect_subject_mismatch(
    volumes: list[np.ndarray],
    foreground: list[np.ndarray],
    alignment: AlignmentMetrics,
    register: Registration,
) -> tuple[IndexPair, str] | None:
    """Return the indices of two 1 mm `volumes` that differ in anatomy and the evidence, or None.

    Blurred scans of one patient are as dissimilar as sharp scans of two. The baseline is therefore
    the registered mirror image, which has the same contrast and blur but other cortical folds.
    """
    i, j = pair = find_weakest_link(alignment.similarity)
    similarity = alignment.similarity[pair]
    if not alignment.is_measurable or similarity >= SAME_SUBJECT_SIMILARITY:
        return None
    block_mm = compute_block_size(int(np.count_nonzero(foreground[i])))

    def make_view(values: np.ndarray, mask: np.ndarray) -> View:
        image = Placed(shift_to_positive(values, mask), np.eye(4))
        return View(image, Placed(mask, np.eye(4)).downsample(block_mm))

    fixed = make_view(volumes[i], foreground[i])
    moving = make_view(volumes[j][::-1], foreground[j][::-1])
    to_fixed = np.linalg.inv(register(fixed, moving))
    mirrored = moving.image.apply_transform(to_fixed).resample_to(fixed.image)
    baseline = downsample_scan(
        {"fixed": volumes[i], "mirrored": mirrored},
        {"fixed": foreground[i], "mirrored": mirrored > 0},
    )
    mirrored_similarity = AlignmentMetrics(baseline).similarity[0, 1]
    if mirrored_similarity > similarity + MIN_SIMILARITY_MARGIN:
        return pair, MIRRORED
    if similarity < mirrored_similarity + MIN_SIMILARITY_MARGIN:
        return pair, DIFFERENT_ANATOMY
    return None
