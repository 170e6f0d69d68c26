"""A diffusion sampler: the second-order multistep solver DPM-Solver++(2M)."""

from collections.abc import Iterator, Sequence
from math import expm1, log, sqrt

from torch import Tensor

from zoo_core.interfaces import Denoiser, Estimate, Level, Sampler


class Multistep(Sampler):
    """Extrapolates the clean label map from the last two estimates. The first step is DDIM's."""

    def __call__(
        self, denoiser: Denoiser, noise: Tensor, schedule: Sequence[Level]
    ) -> Iterator[Estimate]:
        x = noise
        previous_clean, previous_step_size = None, 0.0
        for t, signal, next_signal in schedule:
            logits = denoiser(x, t)
            clean = logits.clamp(-1, 1)
            yield Estimate(clean, logits)
            if next_signal == 1:  # the last level
                return
            step_size = (compute_log_snr(next_signal) - compute_log_snr(signal)) / 2
            target = clean
            if previous_clean is not None:
                target = clean + step_size / (2 * previous_step_size) * (clean - previous_clean)
            noise_ratio = sqrt((1 - next_signal) / (1 - signal))
            x = noise_ratio * x - sqrt(next_signal) * expm1(-step_size) * target
            previous_clean, previous_step_size = clean, step_size


def compute_log_snr(signal: float) -> float:
    """Return the log signal-to-noise ratio at a level whose alpha-bar is `signal`."""
    return log(signal / (1 - signal))
