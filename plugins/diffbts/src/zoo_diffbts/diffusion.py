"""The noise schedule: 1,000 steps, with beta rising linearly."""

import numpy as np

from zoo_core.interfaces import Level

TIMESTEP_COUNT = 1000
ALPHA_BAR = np.cumprod(1 - np.linspace(1e-4, 0.02, TIMESTEP_COUNT))  # for each t


def create_schedule(steps: int) -> list[Level]:
    """Return `steps` evenly spaced levels from t = 999 down to 0. A single step stays at 999."""
    times = np.rint(np.linspace(TIMESTEP_COUNT - 1, 0, steps)).astype(int).tolist()
    signals = ALPHA_BAR[times].tolist()
    return list(map(Level, times, signals, [*signals[1:], 1.0], strict=True))
