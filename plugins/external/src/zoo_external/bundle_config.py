"""A MONAI bundle's inference config, read as data. No expression in it is evaluated."""

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml
from monai import transforms

from zoo_core.checkpoints.foreign import Foreign
from zoo_core.errors import CheckpointError
from zoo_external.file_loading import MAX_TEXT_BYTES

MAX_RESOLUTION_STEPS = 10_000  # bounds circular and exponentially expanding references
MAX_NESTING_DEPTH = 100  # bounds a cycle through a list or dict


def get_class_name(component: dict[str, Any]) -> str:
    """Return the `_target_` of a config component, without its module path."""
    return component["_target_"].rpartition(".")[2]


class BundleConfig:
    """The parsed configs/inference.json or .yaml, in which "@name" is a reference."""

    def __init__(self, source: Foreign) -> None:
        names = [f"configs/inference.{extension}" for extension in ("json", "yaml", "yml")]
        data = source.read(*names, limit=MAX_TEXT_BYTES)
        self.sections = json.loads(data) if names[0] in source.files else yaml.safe_load(data)
        self.location = source.location
        self._step_count = 0

    def dereference(self, value: Any, depth: int = 0) -> Any:
        """Return the value that `value` refers to, or `value` itself if it is no reference.

        Raises:
            CheckpointError: The reference is undefined, relative or circular.
        """
        self._check_limits(depth)
        while isinstance(value, str) and value.startswith("@"):
            self._check_limits(depth)
            reference = value
            value = self.sections
            try:
                for key in re.split("#|::", reference[1:]):
                    value = value[int(key) if isinstance(value, list) else key]
            except LookupError, TypeError, ValueError:
                raise CheckpointError(
                    f"The config of {self.location} has the undefined or relative reference "
                    f"{reference[:60]!r}. Replace it with an absolute reference or the value."
                ) from None
        return value

    def resolve(self, value: Any, depth: int = 0) -> Any:
        """Dereference `value` recursively. Raise CheckpointError for an expression or macro."""
        value = self.dereference(value, depth)
        if isinstance(value, dict):
            return {key: self.resolve(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [self.resolve(item, depth + 1) for item in value]
        if isinstance(value, str) and value.startswith(("$", "%")):
            raise CheckpointError(
                f"The config of {self.location} computes a setting with {value[:60]!r}, and no "
                "code from a config is run. Replace it with the value."
            )
        return value

    def iter_transforms(self, section: Any, depth: int = 0) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield (class name without the "d" suffix, arguments) for each enabled image transform."""
        section = self.dereference(section, depth)
        if isinstance(section, list):
            for item in section:
                yield from self.iter_transforms(item, depth + 1)
        elif not isinstance(section, dict):
            self.resolve(section)  # raises if it is an expression
        elif not self._is_disabled(section):
            name = get_class_name(section)
            if name == "Compose":
                yield from self.iter_transforms(section["transforms"], depth + 1)
            elif self.resolve(section.get("keys")) not in ("label", ["label"]):
                has_no_suffix = hasattr(transforms, f"{name}d")  # SpatialPad ends in "d" itself
                yield (name if has_no_suffix else re.sub("(d|D|Dict)$", "", name)), section

    def _is_disabled(self, component: dict[str, Any]) -> bool:
        """Interpret `_disabled_` as MONAI does: of all strings, only "true" disables."""
        value = self.resolve(component.get("_disabled_", False))
        return value.strip().lower() == "true" if isinstance(value, str) else bool(value)

    def _check_limits(self, depth: int) -> None:
        """Count one step, and raise CheckpointError if the count or `depth` exceeds its limit."""
        self._step_count += 1
        if self._step_count > MAX_RESOLUTION_STEPS or depth > MAX_NESTING_DEPTH:
            raise CheckpointError(
                f"The config of {self.location} has circular references, or expands to more than "
                f"{MAX_RESOLUTION_STEPS:,} values."
            )
