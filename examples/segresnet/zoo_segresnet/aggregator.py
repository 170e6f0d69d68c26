"""An aggregator that is robust to outlying members."""

from pydantic import NonNegativeInt
from torch import Tensor

from zoo_core.interfaces import Aggregator


class TrimmedMean(Aggregator):
    """The mean at each voxel without the `trim` lowest and the `trim` highest probabilities."""

    trim: NonNegativeInt = 1

    def __call__(self, members: Tensor) -> Tensor:
        trim = min(self.trim, (len(members) - 1) // 2)  # keep at least one member
        return members.sort(dim=0).values[trim : len(members) - trim].mean(dim=0)
