"""The brain extractor's network: a small 3D U-Net that covers a head in one forward pass.

It implements `Segmenter`, so that the ordinary trainer trains it. It reads any one sequence, at
2.5 mm, from the FLAIR channel, and predicts the brain in the whole tumour channel.
"""

from itertools import pairwise
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from zoo_core.interfaces import Run, Segmenter
from zoo_core.names import REGIONS, SEQUENCES
from zoo_core.networks.tiling import Tiling
from zoo_core.options import Options

INPUT_CHANNEL = SEQUENCES.index("flair")


def make_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
) -> nn.Sequential:
    """Return a convolution followed by batch normalisation and ReLU."""
    padding = (kernel_size - 1) // 2
    convolution = nn.Conv3d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm3d(out_channels), nn.ReLU(inplace=True))


class BrainNetConfig(Options):
    """`widths` holds the channel counts of the three resolution levels."""

    widths: tuple[PositiveInt, ...] = Field((16, 32, 48), min_length=3, max_length=3)
    norm: Literal["batch"] = "batch"  # Other norms would depend on the patch size.


class BrainNet(Segmenter):
    """A U-Net with additive skip connections: (B, 4, X, Y, Z) to (B, 3, X, Y, Z) logits."""

    Config = BrainNetConfig

    def __init__(self, config: BrainNetConfig) -> None:
        super().__init__(config)
        first, *_, last = config.widths
        levels = list(pairwise(config.widths))
        # No layer runs at full resolution: the stem has stride 2, and the head upsamples.
        self.stem = nn.Sequential(make_block(1, first, 4, 2), make_block(first, first))
        self.down = nn.ModuleList(
            nn.Sequential(make_block(narrow, wide, 3, 2), make_block(wide, wide))
            for narrow, wide in levels
        )
        self.bottom = make_block(last, last)
        self.narrow = nn.ModuleList(
            make_block(wide, narrow, 1) for narrow, wide in reversed(levels)
        )
        self.up = nn.ModuleList(make_block(narrow, narrow) for narrow, _ in reversed(levels))
        self.head = nn.ConvTranspose3d(first, 1, 2, 2)

    def forward(self, image: Tensor) -> Tensor:
        x, skips = self.stem(image[:, INPUT_CHANNEL, None]), []
        for down in self.down:
            skips.append(x)
            x = down(x)
        x = x + self.bottom(x)
        for narrow, up in zip(self.narrow, self.up, strict=True):
            x = up(F.interpolate(narrow(x), scale_factor=2.0) + skips.pop())
        return self.head(x).expand(-1, len(REGIONS), -1, -1, -1)

    @torch.inference_mode()
    def predict_probability(self, head: np.ndarray) -> np.ndarray:
        """Return the brain probability of one normalised (X, Y, Z) image."""
        image = torch.from_numpy(head).expand(len(SEQUENCES), -1, -1, -1)
        return self.segment(image, Tiling(), Run(torch.Generator()))[0].contiguous().numpy()
