"""The configs of the installed models, read without weights, torch or network access."""

from contextlib import suppress
from pathlib import Path

from zoo_core.checkpoints.checkpoint import read_config
from zoo_core.checkpoints.config import Config
from zoo_core.errors import ZooError
from zoo_core.registry import installed


def read_installed_configs(name: str | None = None) -> list[Config]:
    """Return the config of each model that a plugin ships on disk, or only of the model `name`."""
    configs = []
    for spec in (entry.spec for entry in installed().list_entries("model")):
        if name in (None, spec.name) and Path(spec.source).is_dir():
            with suppress(ZooError):  # The error is reported when that model is loaded.
                configs.append(read_config(Path(spec.source)))
    return configs
