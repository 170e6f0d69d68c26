"""Lesion-wise metrics of BraTS, in which every lesion and false positive has equal weight."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from zoo.metrics.volumes import CONNECTIVITY_26
from zoo_core.images.overlap import Mask

CONNECTIVITY_18 = ndimage.generate_binary_structure(3, 2)

Scores = dict[str, float]  # by metric name


@dataclass(frozen=True)
class LesionRule:
    """How a protocol groups connected components into lesions."""

    dilation_count: int  # components that touch after this many dilations are one lesion
    max_ignored_mm3: float  # reference lesions up to this volume are not scored


class LabelledLesions(NamedTuple):
    """A mask, and the lesion label (from 1) of each voxel of the dilated mask."""

    mask: Mask
    dilated_labels: NDArray[np.int32]

    @property
    def labels(self) -> NDArray[np.int32]:
        """The lesion label of each voxel of `mask`, and 0 elsewhere."""
        return self.dilated_labels * self.mask


def label_lesions(mask: Mask, dilation_count: int) -> LabelledLesions:
    """Label the 26-connected components of `mask` after `dilation_count` dilations.

    Labels ascend in Fortran order, as in a NIfTI file, because BraTS 2024 breaks ties by label.
    """
    dilated = mask
    if dilation_count > 0:
        dilated = ndimage.binary_dilation(mask, CONNECTIVITY_18, dilation_count)
    return LabelledLesions(mask, ndimage.label(dilated.T, CONNECTIVITY_26)[0].T)


def compute_lesion_scores(
    prediction: LabelledLesions,
    reference: LabelledLesions,
    spacing: Sequence[float],
    max_ignored_mm3: float,
    score_pair: Callable[[Mask, Mask], Scores],
    metric_ranges: Mapping[str, tuple[float, float]],
) -> Scores:
    """Average metrics over the reference lesions and the false positives.

    Args:
        prediction: The predicted lesions.
        reference: The reference lesions, on the same grid.
        spacing: The voxel size in mm.
        max_ignored_mm3: Reference lesions up to this volume are not scored.
        score_pair: Scores the predicted lesions that touch a reference lesion against it.
        metric_ranges: The worst and the best value of each metric to average.

    Returns:
        `lesion_<metric>` for each metric, `lesions_found`, `lesions_missed` and `lesions_false`.
    """
    predicted_labels = prediction.labels
    detected, missed_count = [], 0
    for label in np.unique(reference.dilated_labels[reference.mask]):
        dilated_lesion = reference.dilated_labels == label
        lesion = reference.mask & dilated_lesion
        if np.count_nonzero(lesion) * prod(spacing) <= max_ignored_mm3:
            continue
        is_matched = np.zeros(predicted_labels.max(initial=0) + 1, dtype=bool)
        is_matched[predicted_labels[dilated_lesion & prediction.mask]] = True
        if is_matched.any():
            detected.append(score_pair(is_matched[predicted_labels], lesion))
        else:
            missed_count += 1

    # A predicted lesion that touches an ignored reference lesion is not a false positive.
    matched_labels = np.unique(predicted_labels[prediction.mask & (reference.dilated_labels > 0)])
    false_count = len(np.unique(predicted_labels[prediction.mask])) - len(matched_labels)
    means = {}
    for metric, (worst, best) in metric_ranges.items():
        values = [scores[metric] for scores in detected] + [worst] * (missed_count + false_count)
        means[f"lesion_{metric}"] = fmean(values) if values else best
    return means | {
        "lesions_found": len(detected),
        "lesions_missed": missed_count,
        "lesions_false": false_count,
    }
