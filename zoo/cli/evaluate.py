import json
from pathlib import Path
from typing import Annotated

import typer

from zoo.evaluation import DEFAULT_PROTOCOL, evaluate

Protocol = Annotated[
    str, typer.Option(help="brats2023, brats2023-men, brats2023-met, brats2024 or brats2020.")
]
ReferenceLabels = Annotated[
    str | None, typer.Option(help="The references' label convention, such as brats2023 or msd.")
]


def run_command(
    predictions: Annotated[
        list[Path], typer.Argument(help="A directory of masks. Several are compared pairwise.")
    ],
    references: Annotated[Path, typer.Argument(help="A dataset, a directory of masks, or a CSV.")],
    protocol: Protocol = DEFAULT_PROTOCOL,
    prediction_labels: Annotated[
        list[str] | None,
        typer.Option(
            help="The label convention of another tool's masks: once, or for each directory."
        ),
    ] = None,
    reference_labels: ReferenceLabels = None,
    tolerance_mm: Annotated[float, typer.Option(help="The tolerance of surface Dice.")] = 1.0,
    csv: Annotated[
        Path | None, typer.Option(help="Write each case's scores here, and the summary beside it.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON.")] = False,
) -> None:
    """Score masks against references, as the BraTS challenges do."""
    if csv:
        from zoo.evaluation.results import check_scores_path

        check_scores_path(csv)
    scores = evaluate(
        predictions if len(predictions) > 1 else predictions[0],
        references,
        protocol,
        prediction_labels=prediction_labels or None,
        reference_labels=reference_labels,
        tolerance_mm=tolerance_mm,
    )
    typer.echo(json.dumps(scores.to_dict(), indent=2) if as_json else scores)
    if csv:
        typer.echo(f"Wrote {', '.join(map(str, scores.to_csv(csv)))}", err=True)
