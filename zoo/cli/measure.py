import sys
from pathlib import Path
from typing import Annotated

import typer

Scans = Annotated[
    Path | None, typer.Option(help="The scans, if they have moved or the masks are another tool's.")
]
PredictionLabels = Annotated[
    str | None,
    typer.Option(
        "--prediction-labels", "--labels", help="The label convention of another tool's masks."
    ),
]


def run_command(
    out: Annotated[Path, typer.Argument(help="A directory of masks from any tool.")],
    scans: Scans = None,
    prediction_labels: PredictionLabels = None,
    verdicts: Annotated[
        Path | None, typer.Option(help="Verdicts from the report, to join to volumes.csv.")
    ] = None,
) -> None:
    """Write volumes.csv, lesions.csv and changes.csv from the current mask files."""
    from zoo.measurement.api import measure

    tables = measure(out, scans=scans, prediction_labels=prediction_labels, verdicts=verdicts)
    for note in tables.notes:
        print(f"Warning: {note}", file=sys.stderr)
    for name, rows in (
        ("volumes", tables.rows),
        ("lesions", tables.lesions),
        ("changes", tables.changes),
    ):
        print(f"Wrote {out / name}.csv: {len(rows)} {'row' if len(rows) == 1 else 'rows'}")
    if tables.failures:
        sys.exit("\n".join(f"Error: {row['case']}: {row['error']}" for row in tables.failures))
