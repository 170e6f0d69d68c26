"""Phantoms and contract checks, for the tests of this project and of plugins.

Names are imported lazily, so writing a phantom does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zoo_core.testing.contracts import (
        check_aggregator,
        check_recipe,
        check_sampler,
        check_segmenter,
    )
    from zoo_core.testing.phantom import write_phantom
    from zoo_core.testing.random_checkpoint import untrained

__all__ = [
    "check_aggregator",
    "check_recipe",
    "check_sampler",
    "check_segmenter",
    "untrained",
    "write_phantom",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = {"untrained": "random_checkpoint", "write_phantom": "phantom"}.get(name, "contracts")
    return getattr(import_module(f"{__name__}.{module}"), name)
