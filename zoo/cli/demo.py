from pathlib import Path
from typing import Annotated

import typer

CASE_ID = "synthetic"


def run_command(
    out: Annotated[Path, typer.Option("--out", "-o", help="Output directory.")] = Path("demo"),
    model: Annotated[
        str | None, typer.Option("--model", "-m", help="By default, the recommended one.")
    ] = None,
) -> None:
    """Segment a synthetic, brain-like case, and write its mask, a picture and a report."""
    from zoo.outputs.result import format_volumes
    from zoo.prediction.loading import load
    from zoo.reporting.page import report as write_report
    from zoo_core.scans.preparers import BrainExtraction, Registration, find_preparer
    from zoo_core.testing.phantom import write_phantom

    segmenter = load(model)
    # The case has a skull and a misaligned sequence if a plugin can correct those.
    case_directory = write_phantom(
        out / "input" / CASE_ID,
        skull=bool(find_preparer(BrainExtraction)),
        misaligned="t2" if find_preparer(Registration) else None,
    )
    print(f"Generated a synthetic case in {case_directory}. It does not test accuracy.")
    result = segmenter.predict(case_directory)
    if result.scan.steps:
        print(f"It needed {' and '.join(result.scan.steps)}.")
    print(f"{segmenter.name} found {format_volumes(result.volumes_ml)}.")
    for warning in result.warnings:
        print(f"Warning: {warning}")
    print(f"Mask:    {result.save(out, uncertainty=True)}")
    result.plot(out / f"{CASE_ID}.png")
    print(f"Picture: {out / f'{CASE_ID}.png'}")
    print(f"Report:  {write_report(out).path}")
