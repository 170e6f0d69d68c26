"""Ensembling of nnU-Net's cross-validation folds."""

from torch import Tensor

from zoo_core.interfaces import Aggregator


class MeanLogit(Aggregator):
    """The sigmoid of the mean of the members' logits."""

    def __call__(self, members: Tensor) -> Tensor:
        # Outside the brain all members are exactly zero, and the result must stay zero.
        return members.logit(eps=1e-7).mean(0).sigmoid() * (members.amax(0) > 0)
