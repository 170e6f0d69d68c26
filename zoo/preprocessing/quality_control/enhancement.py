"""Detect a T1ce in which no vessel enhances, as after a failed injection.

A false alarm would lose a real tumour's enhancing region, so the thresholds lie beyond the values
of all real cases. docs/quality-control.md gives the margins.
"""

from zoo.preprocessing.morphology import binary_erosion
from zoo.preprocessing.quality_control.features import DownsampledScan
from zoo.preprocessing.quality_control.modality_classifier import Logits, get_top_class
from zoo_core.scans.enhancement import SURFACE_BLOCKS, measure_excess_enhancement

MIN_EXCESS_ENHANCEMENT = 1.4
# If the T1 exceeds the T1ce by this much, the two are swapped rather than both unenhanced.
SWAPPED_EXCESS_ENHANCEMENT = 2.8
# The log-odds of T1 against T1ce that are needed if there is no T1 to compare with.
UNPAIRED_LOG_ODDS = 6.0


def lacks_enhancement(
    scan: DownsampledScan, t1ce_index: int, t1_index: int | None, logits: Logits
) -> bool:
    """Return True if the volume that is given as the T1ce shows no contrast enhancement.

    Args:
        scan: The downsampled volumes.
        t1ce_index: The index of the T1ce in `scan`.
        t1_index: The index of the T1, or None if there is none.
        logits: The modality classifier's output for the T1ce, with no T1 in its context.
    """
    # The excess is also low if both images enhance, which only the classifier can tell.
    if get_top_class(logits) != "t1":
        return False
    if t1_index is None:
        return logits["t1"] - logits["t1ce"] >= UNPAIRED_LOG_ODDS
    brain = scan.foreground[t1_index] & scan.foreground[t1ce_index]
    interior = binary_erosion(brain, SURFACE_BLOCKS)
    t1, t1ce = scan.values[t1_index], scan.values[t1ce_index]
    return bool(
        interior.any()
        and measure_excess_enhancement(t1, t1ce, brain, interior) < MIN_EXCESS_ENHANCEMENT
        and measure_excess_enhancement(t1ce, t1, brain, interior) < SWAPPED_EXCESS_ENHANCEMENT
    )
