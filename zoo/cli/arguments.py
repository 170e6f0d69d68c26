"""The arguments that select cases, which several commands share."""

from pathlib import Path
from typing import Annotated

import typer

_PANEL = "One case, file by file"

Inputs = Annotated[
    list[Path] | None,
    typer.Argument(help="Case directories, cohort directories or CSVs.", show_default=False),
]
T1 = Annotated[Path | None, typer.Option(help="T1 without contrast.", rich_help_panel=_PANEL)]
T1ce = Annotated[Path | None, typer.Option(help="T1 with contrast.", rich_help_panel=_PANEL)]
T2 = Annotated[Path | None, typer.Option(help="T2.", rich_help_panel=_PANEL)]
Flair = Annotated[Path | None, typer.Option(help="T2 FLAIR.", rich_help_panel=_PANEL)]
BrainMask = Annotated[
    Path | None, typer.Option(help="Replaces skull stripping.", rich_help_panel=_PANEL)
]
Order = Annotated[
    str | None, typer.Option(help="The channel order of 4D or numbered files: flair,t1,t1ce,t2.")
]
CheckContent = Annotated[
    bool, typer.Option(help="Check from the voxels that each file is its named sequence.")
]
