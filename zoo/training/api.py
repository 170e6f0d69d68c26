"""`zoo.train`: one training run, or a cross-validation by patient."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from zoo.training.cross_validation import CrossValidation, cross_validate
from zoo.training.data_sources import PerDirectoryOption, find_training_data
from zoo.training.runner import TrainingJob, run_training
from zoo_core.checkpoints.checkpoint import Checkpoint
from zoo_core.errors import ZooError


def train(
    recipe: str | Path,
    data: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    val: str | Path | Sequence[str | Path] = (),
    folds: int | None = None,
    parent: str | Path | None = None,
    minutes: float | None = None,
    changes: Mapping[str, Any] | None = None,
    labels: PerDirectoryOption = (),
    weights: PerDirectoryOption = (),
    order: str | None = None,
    check_content: bool = True,
    cache: str | Path | None = None,
    device: str | None = None,
    compiled: bool = False,
) -> Checkpoint | CrossValidation | None:
    """Train or fine-tune a model. The same call resumes an interrupted run.

    Args:
        recipe: A registered recipe's name, or a TOML file that changes one.
        data: Directories or CSV manifests of labelled training cases.
        out: The run's directory.
        val: Labelled validation cases of other patients.
        folds: Cross-validate by patient with this many folds.
        parent: A model whose weights to start from (`--from`).
        minutes: Fit the learning rate schedule into this duration.
        changes: Nested overrides of the recipe (`--set`).
        labels: The masks' label convention, for all directories or by directory.
        weights: The relative sampling weight of each directory's cases (`--weight`).
        order: The sequence order of numbered or 4D files, as in "t1,t1ce,t2,flair".
        check_content: Run quality control on each scan.
        cache: The directory of preprocessed cases; `out/cache` by default.
        device: "cpu" or "cuda"; a GPU if there is one by default.
        compiled: Use `torch.compile`.

    Returns:
        The best checkpoint, or with `folds` the out-of-fold `scores` and the folds' `ensemble`.
        In distributed training, every process but the main one returns None.

    Raises:
        ZooError: An option or case is invalid, or a patient is in both `data` and `val`.
    """
    if not val and folds is None:
        raise ZooError("Give validation cases with --val, or cross-validate with --folds.")
    training_cases, case_weights, validation_cases = find_training_data(
        [data] if isinstance(data, str | Path) else data,
        [val] if isinstance(val, str | Path) else val,
        labels,
        weights,
        order,
    )
    overrides = dict(changes or {})
    if minutes is not None:
        overrides["minutes"] = minutes
    job = TrainingJob(
        recipe=str(recipe),
        training_cases=training_cases,
        validation_cases=validation_cases,
        directory=Path(out).expanduser(),
        overrides=overrides,
        parent=str(parent) if parent else None,
        case_weights=case_weights,
        check_content=check_content,
        cache_directory=Path(cache).expanduser() if cache else Path(out).expanduser() / "cache",
        device=device,
        compiled=compiled,
    )
    return run_training(job) if folds is None else cross_validate(job, folds)
