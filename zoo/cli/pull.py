from typing import Annotated

from typer import Argument


def run_command(
    model: Annotated[str, Argument(help="A model's name, or hf:owner/repo or hf:owner/repo@rev.")],
) -> None:
    """Download a model from the Hugging Face Hub and check it, so that it works offline."""
    from zoo_core.checkpoints.sources import pull_checkpoint

    checkpoint, origin = pull_checkpoint(model)
    print(f"{checkpoint.config.name} is on this machine, and works offline.")
    print(f"sha256 {checkpoint.digest}")
    print(origin)
