"""Select one stack for each sequence of a study, and give a reason for every stack.

A part is one of several stacks from a single acquisition, such as an echo or a Dixon water image.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from zoo_clinical.formats.dicom.contrast import split_by_contrast
from zoo_clinical.formats.dicom.sequence_rules import WEIGHTINGS, classify_stack
from zoo_clinical.formats.dicom.stacks import Stack, Study
from zoo_core.cases.sequence_names import parse_sequence_name
from zoo_core.errors import CaseError
from zoo_core.names import SEQUENCES

_WHOLE_BRAIN_MM = 115.0  # the smallest extent of a field of view that covers the brain
_RANKING_RULE = "whole brain, then original, then finest, then latest"
# The ImageType of the part to use from a Dixon, MP2RAGE or multi-echo acquisition.
_PRIMARY_IMAGE_TYPES = {"WATER", "W", "UNI", "MEAN", "RMS"}
_MINUTE_PREFIX_LENGTH = len("YYYYMMDDHHMM")
_TYPICAL_TE_MS = {"t1": 0, "t2": 100, "flair": 100}


@dataclass
class SeriesSelection:
    """The outcome for one study. Its texts refer to series by number, never by description."""

    stacks: dict[str, Stack] = field(default_factory=dict)  # by sequence name
    reasons: dict[Stack, str] = field(default_factory=dict)  # why each is selected or skipped
    warnings: list[str] = field(default_factory=list)
    error: str | None = None


def select_series(study: Study) -> SeriesSelection:
    """Return the best t1, t1ce, t2 and flair of `study`."""
    selection = SeriesSelection()
    candidates = _collect_candidates(study, selection)
    t1_stacks = candidates.pop("t1", [])
    is_voxel_based = False
    try:
        candidates["t1"], candidates["t1ce"], is_voxel_based = split_by_contrast(t1_stacks)
    except CaseError as error:
        selection.error = str(error)
        selection.reasons |= dict.fromkeys(t1_stacks, "a T1, but its contrast state is unknown")

    for name in SEQUENCES:
        if candidates.get(name):
            _select_best(name, candidates[name], selection)
    t1_names = selection.stacks.keys() & {"t1", "t1ce"} if is_voxel_based else set()
    for name in t1_names:
        stack = selection.stacks[name]
        selection.reasons[stack] += "; its contrast state is from time order and voxels"
        if len(t1_names) == 1:
            selection.warnings.append(
                "No header says whether a contrast agent was given. By its voxels, series "
                f"{stack.name} is a {name}; if it is not, name it in a CSV."
            )
    if not selection.stacks and not selection.error:
        reasons = "; ".join(f"series {s.name} is {text}" for s, text in selection.reasons.items())
        selection.error = (
            f"No series is a usable T1, T2 or FLAIR: {reasons}. Export the whole study, or name "
            "its series in a CSV."
        )
    return selection


def _collect_candidates(study: Study, selection: SeriesSelection) -> dict[str, list[Stack]]:
    """Return the usable stacks by weighting, and add the rest to `selection.reasons`."""
    candidates: dict[str, list[Stack]] = defaultdict(list)
    for stack in study.stacks:
        weighting = classify_stack(stack)
        if weighting not in WEIGHTINGS:  # The value is then the reason for skipping the stack.
            selection.reasons[stack] = weighting
        elif stack.error:
            reason = f"unusable: it {stack.error}"
            selection.reasons[stack] = reason
            selection.warnings.append(f"The {weighting} series {stack.name} is {reason}.")
        else:
            candidates[weighting].append(stack)
    for weighting, stacks in candidates.items():
        for stack in stacks:
            if part := next((s for s in stacks if _is_better_part(s, stack, weighting)), None):
                selection.reasons[stack] = f"another part of the acquisition of series {part.name}"
        candidates[weighting] = [stack for stack in stacks if stack not in selection.reasons]
    return candidates


def _is_better_part(stack: Stack, other: Stack, weighting: str) -> bool:
    """Return True if both are parts of one acquisition, and `stack` is the one to use."""
    is_same_series = stack.header.series_uid == other.header.series_uid
    # Two absent times compare equal on purpose: otherwise the fat image of an anonymised Dixon
    # acquisition could be selected. TR, contrast evidence and grid must still match.
    is_simultaneous = (
        stack.acquisition_time[:_MINUTE_PREFIX_LENGTH]
        == other.acquisition_time[:_MINUTE_PREFIX_LENGTH]
        and stack.header.tr == other.header.tr
        and _get_contrast_evidence(stack) == _get_contrast_evidence(other)
        and stack.layout.grid.geometry_equal(other.layout.grid)
    )
    is_primary, is_other_primary = (
        not _PRIMARY_IMAGE_TYPES.isdisjoint(part.header.image_type) for part in (stack, other)
    )
    if is_primary != is_other_primary:
        return is_primary and (is_same_series or is_simultaneous)
    te_error, other_te_error = (
        abs(part.header.te - _TYPICAL_TE_MS[weighting]) for part in (stack, other)
    )
    return is_same_series and te_error < other_te_error


def _get_contrast_evidence(stack: Stack) -> tuple[bool | None, bool]:
    """Return (contrast state in the description or None, whether a contrast tag is set)."""
    return parse_sequence_name(stack.header.description).contrast, stack.header.has_contrast_tag


def _select_best(name: str, stacks: Sequence[Stack], selection: SeriesSelection) -> None:
    """Add the best of `stacks`, by _RANKING_RULE, to `selection` as the sequence `name`."""
    extents_mm = {stack: min(stack.layout.grid.physical_extent) for stack in stacks}
    whole_brain_mm = min(_WHOLE_BRAIN_MM, 0.85 * max(extents_mm.values()))

    def compute_rank(stack: Stack) -> tuple:
        # The coarsest axis counts first, because finer pixels are often only interpolated.
        # Spacings are negated, so that the finest has the highest rank.
        fineness = sorted(-round(spacing, 1) for spacing in stack.layout.grid.spacing)
        # The latest wins, because a series is repeated when the first attempt was poor.
        recency = stack.acquisition_time, float(stack.name)
        return extents_mm[stack] >= whole_brain_mm, not _is_derived(stack), fineness, recency

    best = max(stacks, key=compute_rank)
    selection.stacks[name] = best
    reason = f"a {name}, but series {best.name} is better ({_RANKING_RULE})"
    selection.reasons |= dict.fromkeys(stacks, reason)
    if len(stacks) == 1:
        selection.reasons[best] = f"the only {name}"
    else:
        numbers = ", ".join(stack.name for stack in stacks)
        selection.reasons[best] = f"the best of series {numbers} ({_RANKING_RULE})"
    if _is_derived(best):
        selection.warnings.append(f"The {name} is series {best.name}, which is marked as derived.")


def _is_derived(stack: Stack) -> bool:
    """Return True if ImageType is DERIVED, except for a primary part such as Dixon water."""
    image_type = stack.header.image_type
    return "DERIVED" in image_type and _PRIMARY_IMAGE_TYPES.isdisjoint(image_type)
