"""The Sugeno λ-measure, and the Choquet integral over it."""

import itertools
import math
from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from zoo_core.checkpoints.config import MOST_MEMBERS
from zoo_core.options import Options


class Measure(Options):
    """One region's fuzzy measure, with the statistics that it was fitted from."""

    densities: tuple[Annotated[float, Field(ge=1e-12, lt=1)], ...] = Field(
        min_length=1, max_length=MOST_MEMBERS
    )
    shapley: tuple[float, ...] = ()  # bits
    redundancy: tuple[tuple[float, ...], ...] = ()  # bits shared by each pair of members


def solve_sugeno_lambda(densities: Sequence[float]) -> float:
    """Return the root of 1 + λ = Π(1 + λg) other than 0 (Eq. 11), for densities in (0, 1)."""

    def compute_total_measure(sugeno_lambda: float) -> float:
        """Return μ of all members (Eq. 12). It increases with λ, and is 1 at the root."""
        measure = 0.0
        for density in densities:
            measure += density + sugeno_lambda * density * measure
        return measure

    if len(densities) == 1 or math.isclose(sum(densities), 1, abs_tol=1e-12):
        return 0.0
    # Bisection by hand, since importing scipy.optimize would add to every start-up.
    low, high = -1.0, 1.0
    while compute_total_measure(high) < 1:
        high *= 2
    for _ in range(64):
        middle = (low + high) / 2
        low, high = (middle, high) if compute_total_measure(middle) < 1 else (low, middle)
    return high


def choquet_integral(members: Tensor, densities: Sequence[float]) -> Tensor:
    """Integrate (members, voxels) probabilities to (voxels,), by Eqs. 18 and 19 without a sort.

    Summed by parts, the integral weighs each member by what it adds to the measure of those
    ranked above it. For a λ-measure that is its own g times 1 + λg of each of them.
    """
    if len(densities) == 1:
        return members[0]
    sugeno_lambda = solve_sugeno_lambda(densities)
    terms = members * members.new_tensor(densities)[:, None]
    for j, k in itertools.combinations(range(len(densities)), 2):
        j_ranks_higher = (members[j] >= members[k]).to(members.dtype)
        terms[k].addcmul_(terms[k], j_ranks_higher, value=sugeno_lambda * densities[j])
        terms[j].addcmul_(terms[j], 1 - j_ranks_higher, value=sugeno_lambda * densities[k])
    return torch.clamp(terms.sum(0), members.amin(0), members.amax(0))
