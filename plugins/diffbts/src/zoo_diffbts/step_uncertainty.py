"""Step-uncertainty fusion: later and more certain steps weigh more."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from zoo_core.interfaces import Aggregator, Estimate


def compute_step_weight(index: int, count: int, logits: Tensor) -> Tensor:
    """Return the voxelwise weight of step `index`, from 0, of `count` (Eqs. 10 and 11)."""
    probability = logits.sigmoid().clamp(min=0.001)
    uncertainty = -probability * probability.log()
    step_factor = 1 / (1 + math.exp(-(index + 1) / count))
    return torch.exp(step_factor * (1 - uncertainty))


class StepUncertainty(Aggregator):
    """The weighted mean of the clean estimates, moved from [-1, 1] to [0, 1]."""

    def fuse_steps(self, steps: Sequence[Estimate]) -> Tensor:
        """Return (batch, regions, X, Y, Z) probabilities from the estimates of one chain."""
        weighted_sum, total_weight = (
            torch.zeros_like(steps[0].clean),
            torch.zeros_like(steps[0].clean),
        )
        for index, step in enumerate(steps):
            weight = compute_step_weight(index, len(steps), step.logits)
            weighted_sum.addcmul_(weight, step.clean)
            total_weight += weight
        return (weighted_sum / total_weight + 1) / 2

    def __call__(self, members: Tensor) -> Tensor:
        """Members are read as steps, in order."""
        return self.fuse_steps([Estimate(z.clamp(-1, 1), z) for z in members.logit()])
