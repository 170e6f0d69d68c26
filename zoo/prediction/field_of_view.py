"""Segmenting a scan in which some sequences have a partial field of view."""

from collections.abc import Callable, Collection

from scipy import ndimage

from zoo.metrics.volumes import get_outermost_mask
from zoo.outputs.result import Result
from zoo.preprocessing.scan import Scan
from zoo_core.errors import CaseError

GAP_MARGIN_MM = 5  # a mask that ends this close to a gap may have been truncated by it


def segment_with_fov_check(
    scan: Scan,
    segment: Callable[[Scan], Result],
    accepts_sequences: Callable[[Collection[str]], bool],
) -> Result:
    """Segment `scan` without each sequence whose field-of-view gap the tumour reaches.

    Args:
        scan: The preprocessed case.
        segment: Runs the model on a scan. It is called up to three times.
        accepts_sequences: Returns True if the model can run on the given sequences.

    Raises:
        CaseError: The tumour reaches the gap of a sequence that the model requires.
    """
    full_result = segment(scan)
    if not scan.fov_gaps:
        return full_result

    def segment_without(names: Collection[str]) -> Result | None:
        if not accepts_sequences(scan.volumes.keys() - names):
            return None
        reason = f"{_describe_gaps(names)}, so it was left out."
        return segment(scan.drop_sequences(*names, reason=reason))

    # A gap can hide a whole lesion, so the complete sequences are also segmented on their own.
    reduced_result = segment_without(scan.fov_gaps.keys())
    tumour = get_outermost_mask(full_result.masks)
    if reduced_result:
        tumour = tumour | get_outermost_mask(reduced_result.masks)
    dilated_tumour = ndimage.maximum_filter(tumour, 2 * GAP_MARGIN_MM + 1)
    affected = [name for name, gap in scan.fov_gaps.items() if dilated_tumour[gap].any()]
    if not affected:
        return full_result
    result = reduced_result if len(affected) == len(scan.fov_gaps) else segment_without(affected)
    if result is None:
        raise CaseError(
            f"{_describe_gaps(affected)}. This model requires that sequence. Provide a scan of "
            "the whole brain, or use a model that accepts the remaining sequences.",
            case_id=scan.case.id,
        )
    return result


def _describe_gaps(names: Collection[str]) -> str:
    return f"{' and '.join(names)} covers only part of the brain, and the tumour reaches the rest"
