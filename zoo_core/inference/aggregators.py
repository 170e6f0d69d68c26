"""The built-in aggregators, and the lookup of registered ones."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from zoo_core.errors import ZooError
from zoo_core.images.overlap import compute_dice
from zoo_core.interfaces import Aggregator
from zoo_core.registry import installed


def aggregator_named(name: str, options: Mapping[str, Any] | None = None) -> Aggregator:
    """Create the registered aggregator `name`. An unknown name or option raises `ZooError`."""
    return installed().resolve("aggregator", name).parse(options or {})


def resolve_aggregator_option(option: str, name: str) -> Aggregator:
    """Create the aggregator `name` for the inference `option`, such as "flip_aggregator".

    Raises:
        ZooError: `name` is unknown, or needs fitting, which only ensembles and fusion provide.
    """
    aggregator = aggregator_named(name)
    if aggregator.needs_fit:
        raise ZooError(
            f"{option}={name} is not supported, because {name} must be fitted to an ensemble's "
            f"members. Choose an aggregator that needs no fitting, such as {option}=mean."
        )
    return aggregator


def get_default_aggregator(fitting: bool) -> str:
    """Return "mean", or if `fitting`, the installed aggregator with the highest `fit_rank`."""
    if not fitting:
        return "mean"
    specs = [entry.spec for entry in installed().list_entries("aggregator")]
    return max(specs, key=lambda spec: getattr(spec, "fit_rank", 0)).name


class Mean(Aggregator):
    """The mean of the members' probabilities."""

    def __call__(self, members: Tensor) -> Tensor:
        return members.mean(0)


class Vote(Aggregator):
    """The fraction of members with a probability over 0.5. A tie gives the mean probability."""

    def __call__(self, members: Tensor) -> Tensor:
        votes = (members > 0.5).sum(0)
        return torch.where(2 * votes == len(members), members.mean(0), votes / len(members))


class WeightedMean(Aggregator):
    """A weighted mean. `fit` sets each weight to d / (1 - d), where d is the member's mean Dice."""

    weights: tuple[NonNegativeFloat, ...] | None = None

    @property
    def needs_fit(self) -> bool:
        return self.weights is None

    def __call__(self, members: Tensor) -> Tensor:
        if self.weights is None or len(self.weights) != len(members) or not any(self.weights):
            raise ZooError(
                f"weighted-mean needs {len(members)} weights, one for each member and not all "
                "zero. Set the option weights, or fit the aggregator."
            )
        weights = members.new_tensor(self.weights)
        return torch.tensordot(weights / weights.sum(), members, dims=1).clamp_(0, 1)

    def fit(self, cases: Iterable[tuple[Tensor, Tensor]]) -> Self:
        dice = [  # (cases, members, regions)
            [
                list(map(compute_dice, masks, reference.cpu().numpy(), strict=True))
                for masks in (members > 0.5).cpu().numpy()
            ]
            for members, reference in cases
        ]
        mean_dice = np.mean(dice, axis=(0, 2)).clip(1e-3, 1 - 1e-3)
        return self.changed({"weights": (mean_dice / (1 - mean_dice)).tolist()})
