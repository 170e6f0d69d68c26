"""Inference options that every network accepts."""

from pydantic import Field

from zoo_core.options import Options


class InferenceOptions(Options):
    """The options that every network accepts in addition to its own `Settings`."""

    seed: int = Field(0, ge=0, lt=2**63)
    flips: bool = False  # test-time augmentation with all eight combinations of axis flips
    flip_aggregator: str = "mean"  # the aggregator of those eight predictions
