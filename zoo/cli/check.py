import json
from pathlib import Path
from typing import Annotated

import typer

from zoo.cli.arguments import T1, T2, BrainMask, CheckContent, Flair, Inputs, Order, T1ce


def run_command(
    inputs: Inputs = None,
    t1: T1 = None,
    t1ce: T1ce = None,
    t2: T2 = None,
    flair: Flair = None,
    brain_mask: BrainMask = None,
    order: Order = None,
    labels: Annotated[
        str | None, typer.Option(help="The reference masks' label convention, such as brats2023.")
    ] = None,
    check_content: CheckContent = True,
    csv: Annotated[
        Path | None, typer.Option(help="Write the cases as a manifest that `segment` reads.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON.")] = False,
) -> None:
    """Show what `segment` would find, reject and skip, without running a tumour model."""
    from zoo.batch.dry_run import check

    result = check(
        inputs,
        t1=t1,
        t1ce=t1ce,
        t2=t2,
        flair=flair,
        brain_mask=brain_mask,
        order=order,
        labels=labels,
        check_content=check_content,
        csv=csv,
        on_case=None if as_json else typer.echo,
    )
    typer.echo(json.dumps(result.to_dict(), indent=2) if as_json else result.summary)
    if result.failures:
        raise typer.Exit(1)
