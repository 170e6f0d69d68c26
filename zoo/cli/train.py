from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from zoo.cli.arguments import CheckContent, Order


def run_command(
    recipe: Annotated[str, Argument(help="A recipe from `zoo list`, or a TOML file.")],
    data: Annotated[list[Path], Argument(help="Labelled training cases: directories or a CSV.")],
    out: Annotated[Path, Option("-o", "--out", help="The run's directory.")],
    val: Annotated[list[Path] | None, Option(help="Labelled cases of other patients.")] = None,
    folds: Annotated[int | None, Option(help="The number of cross-validation folds.")] = None,
    parent: Annotated[str | None, Option("--from", help="A model to fine-tune.")] = None,
    minutes: Annotated[float | None, Option(help="A time budget for the whole schedule.")] = None,
    changes: Annotated[
        list[str] | None, Option("--set", help="Change the recipe, as in patches.batch=2.")
    ] = None,
    labels: Annotated[
        list[str] | None, Option(help="The masks' convention, or DIRECTORY=CONVENTION.")
    ] = None,
    weight: Annotated[
        list[str] | None, Option(help="DIRECTORY=0.5 samples its cases half as often.")
    ] = None,
    order: Order = None,
    check_content: CheckContent = True,
    cache: Annotated[Path | None, Option(help="Preprocessed cases; RUN/cache by default.")] = None,
    device: Annotated[str | None, Option(help="cpu or cuda; automatic by default.")] = None,
    compiled: Annotated[bool, Option("--compile", help="Use torch.compile.")] = False,
) -> None:
    """Train or fine-tune a model into RUN/best. The same command resumes."""
    from zoo.training.api import CrossValidation, train
    from zoo_core.options import parse_assignments

    best = train(
        recipe,
        data,
        out,
        val=val or (),
        folds=folds,
        parent=parent,
        minutes=minutes,
        changes=parse_assignments(changes or []),
        labels=labels or (),
        weights=weight or (),
        order=order,
        check_content=check_content,
        cache=cache,
        device=device,
        compiled=compiled,
    )
    if isinstance(best, CrossValidation):
        print(f"{best.scores}\nMasks, scores and the ensemble of the folds are in {out}.")
    elif best:
        print(f"{out / 'best'}: mean validation Dice {best.config.scores[0].mean:.3f}")
