from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from zoo.cli.arguments import CheckContent

AggregatorName = Annotated[
    str | None, Option(help="From `zoo list`. By default mean, or with --fit the highest-ranked.")
]
AggregatorOptions = Annotated[
    list[str] | None, Option("--set", help="An option of the aggregator, as key=value.")
]


def run_command(
    models: Annotated[list[str], Argument(help="Names, checkpoint directories or hf: references.")],
    out: Annotated[Path, Option("-o", "--out", help="The new checkpoint's directory.")],
    fit: Annotated[
        list[Path] | None, Option(help="Labelled cases that no member trained on.")
    ] = None,
    aggregator: AggregatorName = None,
    options: AggregatorOptions = None,
    stand_ins: Annotated[
        list[str] | None, Option("--stand-in", help="A model for cases that lack a sequence.")
    ] = None,
    name: Annotated[str, Option(help="The ensemble's name.")] = "ensemble",
    labels: Annotated[str | None, Option(help="The masks' label convention.")] = None,
    check_content: CheckContent = True,
    device: Annotated[str | None, Option(help="cpu or cuda; automatic by default.")] = None,
) -> None:
    """Combine models from any plugins into one checkpoint."""
    from zoo.prediction.ensemble_factory import save_ensemble
    from zoo_core.options import parse_assignments

    summary = save_ensemble(
        models,
        out,
        fit=fit or (),
        aggregator=aggregator,
        options=parse_assignments(options or []),
        stand_ins=stand_ins or (),
        name=name,
        labels=labels,
        check_content=check_content,
        device=device,
    )
    print(summary)
