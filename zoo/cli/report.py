import sys
from pathlib import Path
from typing import Annotated

import typer

from zoo.cli.evaluate import Protocol, ReferenceLabels
from zoo.cli.measure import PredictionLabels, Scans
from zoo.evaluation import DEFAULT_PROTOCOL

LISTED_CASE_COUNT = 5


def run_command(
    out: Annotated[Path, typer.Argument(help="The output directory of `zoo segment`.")],
    reference: Annotated[
        Path | None, typer.Option(help="References, if they were not beside the scans.")
    ] = None,
    scans: Scans = None,
    protocol: Protocol = DEFAULT_PROTOCOL,
    prediction_labels: PredictionLabels = None,
    reference_labels: ReferenceLabels = None,
) -> None:
    """Write OUT/report.html, a page for reviewing a cohort, highest review score first."""
    from rich.console import Console
    from rich.progress import track

    from zoo.reporting.page import report as write_report

    console = Console(stderr=True)
    report = write_report(
        out,
        reference,
        scans=scans,
        protocol=protocol,
        prediction_labels=prediction_labels,
        reference_labels=reference_labels,
        progress=lambda rows, total: track(
            rows, "Reading", total, console=console, transient=True, disable=not console.is_terminal
        ),
    )
    for note in report.notes:
        print(f"Warning: {note}", file=sys.stderr)
    scores = [
        f"{row.id} {row.review_score:.3f}" for row in report.rows if row.review_score is not None
    ]
    if len(scores) > 1:
        print("Highest review scores:", ", ".join(scores[:LISTED_CASE_COUNT]))
    print(f"Wrote {report.path}")
    if errors := [f"Error: {row.read_error}" for row in report.rows if row.read_error]:
        sys.exit("\n".join(errors))
