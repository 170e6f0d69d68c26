"""`zoo.import_model`: converting a model that another framework trained into a checkpoint."""

import warnings
from dataclasses import replace
from pathlib import Path

from zoo.prediction.loading import build_model
from zoo.prediction.model import Model
from zoo_core.checkpoints.config import sanitize_text
from zoo_core.checkpoints.foreign import Foreign
from zoo_core.errors import CheckpointError, PluginError, ZooError, some
from zoo_core.registry import installed


def import_model(
    source: str | Path,
    out: str | Path,
    *,
    name: str | None = None,
    order: str | None = None,
    regions: str | None = None,
    orientation: str | None = None,
    trainer: str | None = None,
) -> Model:
    """Convert an nnU-Net model or a MONAI bundle to a checkpoint, save it, and return the model.

    The importer's notes, such as an assumed orientation, are issued as UserWarnings.

    Args:
        source: The model's directory, or "hf:owner/repo[@revision]".
        out: The checkpoint directory to write.
        name: The model's name in results and tables.
        order: The sequence of each input channel, such as "t1ce,t1,t2,flair".
        regions: The region or label of each output channel, such as "tc,wt,et".
        orientation: The axis codes of the training images, such as "RAS".
        trainer: For a custom nnU-Net trainer, the built-in trainer that builds the same network.

    Raises:
        ZooError: The model is unsupported or malformed, or its files leave an argument ambiguous.
    """
    foreign = replace(
        Foreign.open(source), order=order, regions=regions, orientation=orientation, trainer=trainer
    )
    importer_name, prefix = _detect_importer(foreign)
    convert = installed().resolve("importer", importer_name)
    try:
        checkpoint = convert(foreign.get_subdirectory(prefix))
    except ZooError, OSError:
        raise
    except Exception as error:  # Untrusted files can make a plugin raise any exception.
        raise CheckpointError(
            f"{foreign.location} is not a valid {importer_name} model ({type(error).__name__}: "
            f"{sanitize_text(str(error))[:200]}). Check that its files are complete and unedited."
        ) from error
    if name:
        checkpoint = replace(checkpoint, config=checkpoint.config.changed({"name": name}))
    model = build_model(checkpoint, "cpu", {})  # validates the weights before anything is written
    model.save(out)
    for note in dict.fromkeys(foreign.notes):
        warnings.warn(sanitize_text(note), stacklevel=2)
    return model


def _detect_importer(foreign: Foreign) -> tuple[str, str]:
    """Return the importer whose marker file is in `foreign`, and the model's path prefix."""
    specs = [entry.spec for entry in installed().list_entries("importer")]
    if not specs:
        raise PluginError(
            "Importing needs a plugin. From a clone of the project: pip install ./plugins/external"
        )
    matches = [
        (spec.name, path.removesuffix(spec.marker))
        for spec in specs
        for path in foreign.files
        if f"/{path}".endswith(f"/{spec.marker}")
    ]
    # Drop nested matches: nnU-Net copies plans.json into its prediction subdirectories.
    prefixes = {prefix for _, prefix in matches}
    models = [
        (importer_name, prefix)
        for importer_name, prefix in matches
        if not any(prefix.startswith(other) for other in prefixes - {prefix})
    ]
    if not models:
        formats = "; ".join(f"{spec.summary}, with its {spec.marker}" for spec in specs)
        raise CheckpointError(f"{foreign.location} holds no model that can be imported: {formats}.")
    if len(models) > 1:
        directories = some(sorted(prefix for _, prefix in models))
        raise CheckpointError(
            f"{foreign.location} holds several models: {directories}. Pass the directory of one."
        )
    return models[0]
