from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from zoo.cli.ensemble import AggregatorName, AggregatorOptions


def run_command(
    directories: Annotated[list[Path], Argument(help="Each tool's masks or probability maps.")],
    out: Annotated[Path, Option("-o", "--out", help="The directory for the fused masks.")],
    fit: Annotated[Path | None, Option(help="Reference masks for some of the cases.")] = None,
    aggregator: AggregatorName = None,
    options: AggregatorOptions = None,
    prediction_labels: Annotated[
        list[str] | None,
        Option(help="The label convention: once for all directories, or for each."),
    ] = None,
    reference_labels: Annotated[
        str | None, Option(help="The references' label convention.")
    ] = None,
    labels: Annotated[str | None, Option(help="The fused masks' label convention.")] = None,
    probabilities: Annotated[
        bool, Option("--probabilities", help="Also write probability maps.")
    ] = False,
    overwrite: Annotated[
        bool,
        Option(
            "--overwrite", help="Replace results, even of other scans, with no copy in earlier/."
        ),
    ] = False,
) -> None:
    """Fuse masks or probability maps that any tools have saved."""
    from zoo.fusion.api import fuse
    from zoo_core.options import parse_assignments

    run = fuse(
        directories,
        out,
        fit=fit,
        aggregator=aggregator,
        options=parse_assignments(options or []),
        prediction_labels=prediction_labels or None,
        reference_labels=reference_labels,
        labels=labels,
        probabilities=probabilities,
        overwrite=overwrite,
    )
    print(run)
    if run.failures:
        raise Exit(1)
