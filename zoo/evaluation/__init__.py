"""Evaluation of any tool's masks under the official BraTS 2020, 2023 and 2024 protocols."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, overload

if TYPE_CHECKING:
    from zoo.evaluation.comparison import Comparison
    from zoo.evaluation.results import Evaluation
    from zoo.outputs.result import Result
    from zoo_core.results.saved import SavedResult

DEFAULT_PROTOCOL = "brats2023"


@overload
def evaluate(
    predictions: str | Path | Result | SavedResult,
    references: str | Path,
    protocol: str = ...,
    *,
    prediction_labels: str | Sequence[str] | None = ...,
    reference_labels: str | None = ...,
    tolerance_mm: float = ...,
) -> Evaluation: ...
@overload
def evaluate(
    predictions: list[str] | list[Path],
    references: str | Path,
    protocol: str = ...,
    *,
    prediction_labels: str | Sequence[str] | None = ...,
    reference_labels: str | None = ...,
    tolerance_mm: float = ...,
) -> Comparison: ...
def evaluate(
    predictions: str | Path | Result | SavedResult | list[str] | list[Path],
    references: str | Path,
    protocol: str = DEFAULT_PROTOCOL,
    *,
    prediction_labels: str | Sequence[str] | None = None,
    reference_labels: str | None = None,
    tolerance_mm: float = 1.0,
) -> Evaluation | Comparison:
    """Score predicted masks against reference masks, paired by case ID.

    Args:
        predictions: A directory of masks, one mask file or one result; or a list to compare.
        references: A dataset, a directory of masks, a CSV manifest or one mask file.
        protocol: brats2020, brats2023, brats2023-men, brats2023-met or brats2024.
        prediction_labels: The label convention of another tool's masks: one for all of
            `predictions`, or one for each. An unedited result always uses that of its record.
        reference_labels: The label convention of `references`, if the files do not determine it.
        tolerance_mm: The tolerance of surface Dice.

    Returns:
        An `Evaluation`, or a `Comparison` if `predictions` is a list.

    Raises:
        ZooError: If an argument has another type, a label convention is ambiguous, or a mask
            cannot be read or aligned with its reference.
    """
    # Imported here, so that the command line starts without SciPy.
    from zoo.evaluation.comparison import Comparison
    from zoo.evaluation.scoring import score_predictions
    from zoo.metrics.protocols import get_protocol

    evaluations = score_predictions(
        predictions if isinstance(predictions, list | tuple) else [predictions],
        references,
        get_protocol(protocol, tolerance_mm),
        prediction_labels,
        reference_labels,
    )
    return Comparison(evaluations) if isinstance(predictions, list | tuple) else evaluations[0]
