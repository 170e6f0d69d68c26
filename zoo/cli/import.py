import warnings
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def run_command(
    source: Annotated[str, Argument(help="The model's directory, or hf:owner/repo.")],
    out: Annotated[Path, Option("-o", "--out", help="The checkpoint directory to write.")],
    name: Annotated[str | None, Option(help="The model's name in results and tables.")] = None,
    order: Annotated[str | None, Option(help="The input channels, as in t1ce,t1,t2,flair.")] = None,
    regions: Annotated[
        str | None, Option(help="The outputs, as in tc,wt,et or background,necrosis,oedema,et.")
    ] = None,
    orientation: Annotated[
        str | None, Option(help="The axis codes of its training files, as in RAS.")
    ] = None,
    trainer: Annotated[
        str | None,
        Option(help="For a custom nnU-Net trainer, the built-in one with the same network."),
    ] = None,
) -> None:
    """Turn another tool's trained model, such as nnU-Net's, into a checkpoint."""
    from zoo.prediction.model_import import import_model

    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always", UserWarning)
        model = import_model(
            source,
            out,
            name=name,
            order=order,
            regions=regions,
            orientation=orientation,
            trainer=trainer,
        )
    for warning in caught_warnings:
        print(warning.message)
    print(model.checkpoint.config.about.summary)
    print(f"Saved {model.name} in {out}. Use it with --model {out}")
