"""`zoo.load`: create a model from an installed name, a directory or a Hub reference."""

import logging
from pathlib import Path
from typing import Any

from zoo.prediction.ensemble import Ensemble
from zoo.prediction.model import Model, NetworkModel
from zoo_core.checkpoints.checkpoint import Checkpoint
from zoo_core.checkpoints.sources import locate_checkpoint
from zoo_core.errors import ZooError, unknown_name
from zoo_core.registry import installed

logger = logging.getLogger(__name__)


def load(name: str | Path | None = None, *, device: str | None = None, **options: Any) -> Model:
    """Load a model.

    Args:
        name: An installed model, a checkpoint directory, or "hf:owner/repo[@revision]". An
            installed name takes precedence over a directory; write "./name" for the directory.
            The default is the recommended model among those installed.
        device: A torch device. The default is a CUDA GPU if there is one, and otherwise the CPU.
        **options: Overrides of the checkpoint's settings, such as `steps=4` or `fast=False`. In an
            ensemble, each option applies to the members that have it.

    Raises:
        ZooError: The checkpoint cannot be read, or the device or an option is invalid.
    """
    if name is None:
        name = installed().get_recommended_model().name
        logger.info("Using %s, the recommended model of those installed.", name)
    checkpoint, origin = locate_checkpoint(name)
    model = build_model(checkpoint, device, options)
    model.hub_commit = getattr(origin, "revision", None)
    return model


def build_model(checkpoint: Checkpoint, device: str | None, options: dict[str, Any]) -> Model:
    """Create the network or ensemble of `checkpoint`. `device` and `options` are as for `load`."""
    if checkpoint.config.ensemble is None:
        return NetworkModel(checkpoint, device, **options)
    members = [build_model(member, device, {}) for member in checkpoint.members]
    option_names = set().union(*(member.option_names for member in members))
    if unknown := options.keys() - option_names:
        raise ZooError(unknown_name("option", min(unknown), option_names))
    for index, member in enumerate(members):
        member_options = {key: options[key] for key in options if key in member.option_names}
        if member_options:
            members[index] = build_model(member.checkpoint, device, member_options)
    return Ensemble.from_checkpoint(checkpoint, members)
