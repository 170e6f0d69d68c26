"""Validation of the options that `zoo.load` passes to a network."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from zoo_core.checkpoints.checkpoint import Checkpoint
from zoo_core.errors import ZooError, unknown_name
from zoo_core.inference.options import InferenceOptions
from zoo_core.options import Options


class RuntimeOptions(Options):
    """Machine-specific options, which results record but checkpoints do not store."""

    precision: Literal["auto", "fp32", "bf16", "int8"] = "auto"
    backend: Literal["auto", "torch", "onednn"] = "auto"


def list_option_names(settings_type: type[Options]) -> set[str]:
    """Return the names of all options of a segmenter whose `Settings` is `settings_type`."""
    types = (InferenceOptions, RuntimeOptions, settings_type)
    return {name for options_type in types for name in options_type.model_fields}


@dataclass(frozen=True)
class NetworkOptions:
    """A checkpoint's stored settings with the caller's overrides applied, grouped by consumer."""

    settings: Options  # the segmenter's own `Settings`
    inference: InferenceOptions
    runtime: RuntimeOptions
    overridden_names: tuple[str, ...]  # excluding the runtime options

    @classmethod
    def parse(
        cls, settings_type: type[Options], stored: dict[str, Any], overrides: dict[str, Any]
    ) -> Self:
        """Apply `overrides` to `stored`. An unknown name or an invalid value raises `ZooError`."""
        option_names = list_option_names(settings_type)
        if unknown := overrides.keys() - option_names:
            raise ZooError(unknown_name("option", min(unknown), option_names))
        overrides = dict(overrides)
        runtime = _pop_options(RuntimeOptions, overrides)
        values = stored | overrides
        inference = _pop_options(InferenceOptions, values)
        settings = settings_type.parse(values)
        if not getattr(settings, "fast", True) and runtime == RuntimeOptions():
            runtime = RuntimeOptions(precision="fp32", backend="torch")
        return cls(settings, inference, runtime, tuple(overrides))

    def dump_values(self) -> dict[str, Any]:
        """Return all but the runtime options as JSON values."""
        return self.settings.model_dump(mode="json") | self.inference.model_dump(mode="json")

    def update_checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        """Return `checkpoint` with the overridden settings. Any change invalidates its scores."""
        if not self.overridden_names:
            return checkpoint
        network = checkpoint.config.network
        assert network is not None
        stored = InferenceOptions().model_dump(mode="json")
        stored |= type(self.settings)().model_dump(mode="json") | network.settings
        values = self.dump_values()
        changes = {key: values[key] for key in self.overridden_names if values[key] != stored[key]}
        if not changes:
            return checkpoint
        network = network.model_copy(update={"settings": network.settings | changes})
        config = checkpoint.config.model_copy(update={"network": network, "scores": ()})
        return replace(checkpoint, config=config)


def _pop_options[T: Options](options_type: type[T], values: dict[str, Any]) -> T:
    """Remove the fields of `options_type` from `values`, and parse them."""
    names = [name for name in options_type.model_fields if name in values]
    return options_type.parse({name: values.pop(name) for name in names})
