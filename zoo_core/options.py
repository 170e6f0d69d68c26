"""Validated, immutable settings: the base of every config, recipe, sampler and aggregator."""

import tomllib
from collections.abc import Iterable, Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from zoo_core.errors import ZooError, unknown_name


class Options(BaseModel):
    """A frozen pydantic model that rejects unknown fields, infinities and NaN."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, values: Any) -> Self:
        """Validate `values`, and raise a one-line `ZooError` that names the first invalid field."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first_error = error.errors()[0]
            field_path = ".".join(map(str, first_error["loc"]))
            if first_error["type"] == "extra_forbidden" and len(first_error["loc"]) == 1:
                raise ZooError(unknown_name("option", field_path, cls.model_fields)) from None
            reason = first_error["msg"].removeprefix("Value error, ")
            raise ZooError(f"Bad value for {field_path or cls.__name__}: {reason}.") from None

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """Return a validated copy with `changes` applied by `merge_options`."""
        return self.parse(merge_options(self.model_dump(), changes))


def merge_options(base: Any, changes: Any) -> Any:
    """Merge `changes` into a copy of `base` recursively. A key such as "0" indexes a list."""
    if isinstance(changes, Mapping) and isinstance(base, Mapping):
        return {**base, **{key: merge_options(base.get(key), new) for key, new in changes.items()}}
    if isinstance(changes, Mapping) and isinstance(base, list | tuple):
        items = {str(index): item for index, item in enumerate(base)}
        if unknown := changes.keys() - items.keys():
            raise ZooError(unknown_name("list index", min(unknown), items))
        return list(merge_options(items, changes).values())
    return changes


def parse_assignments(texts: Iterable[str]) -> dict[str, Any]:
    """Parse `["batch=2", "augmentation.flip=0"]` into nested dicts.

    Each value is parsed as TOML. Otherwise it is a string, except that "none" is None.
    """
    options: dict[str, Any] = {}
    for text in texts:
        key, equals, value_text = text.partition("=")
        if not equals:
            raise ZooError(f"Cannot read the option {text!r}. Write it as key=value.")
        try:
            value = tomllib.loads(f"value = {value_text}")["value"]
        except tomllib.TOMLDecodeError:
            value = None if value_text == "none" else value_text
        for part in reversed(key.strip().split(".")):
            value = {part: value}
        options = merge_options(options, value)
    return options
