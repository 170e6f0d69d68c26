"""PGR-Net's options. The defaults are our reconstruction of the paper's network."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from zoo_core.networks.layers import Norm
from zoo_core.options import Options

Level = Literal[0, 1, 2, 3]


class PGRConfig(Options):
    """The network, its ROI priors and its decision rule."""

    layout: Literal["paper", "released"] = "paper"
    # The ablations of the "paper" layout add up: A plain U-Net, B ROI retention, C top-K
    # selection, D guided encoder, E ROI-aware skips, F ROI-only upsampling.
    variant: Literal["A", "B", "C", "D", "E", "F"] = "F"
    widths: tuple[PositiveInt, ...] = Field((32, 64, 128, 256, 512), min_length=5, max_length=5)
    norm: Norm = "instance"
    # A timm model's name. A prefix such as "hf-hub:" would let a checkpoint start a download.
    encoder: Annotated[str, Field(pattern=r"^[a-z0-9_]+(\.[a-z0-9_]+)?$")] | None = None
    context: tuple[Annotated[int, Field(ge=-16, le=16)], ...] = Field((0,), min_length=1)  # slices
    head_bias: float | None = None  # the output layer's initial bias

    priors: Literal["paper", "released"] = "paper"
    templates: int = Field(10, ge=2, le=32)
    keep: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] = (5, 3, 2, 1)  # at each level
    retention_levels: tuple[Level, ...] = (0, 1, 2, 3)
    key_width: PositiveInt = 64  # for each head; values are twice as wide
    least_gap: float = 0.05  # with a closer runner-up, the whole slice is decoded
    most_entropy: float = 0.9  # likewise above this normalised entropy
    # Weight of a loss that teaches the scorers which ROI fits the tumour. The paper has none, and
    # then the network learns to fall back on every slice, since a mask can only hide features.
    roi_loss: float = Field(0, ge=0)
    floor: float = Field(0, ge=0, le=1)  # of the decoder's mask; 0 is the paper's hard circle


class Slicing(Options):
    """Which slices are run, and how they are padded."""

    fast: bool = True  # False runs every slice
    scout_every: int = Field(4, ge=1, le=8)  # others run only next to a candidate
    smallest: int = Field(144, ge=16, le=512)  # a padded side; a usual brain then has 160² pixels
