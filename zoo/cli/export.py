from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def run_command(
    model: Annotated[str, Argument(help="A name, a directory or an hf: reference.")],
    out: Annotated[Path, Option("-o", "--out", help="The .onnx file to write.")],
) -> None:
    """Write a model as ONNX, for any image size."""
    from zoo.prediction.onnx_export import export

    print(f"Wrote {export(model, out)}")
