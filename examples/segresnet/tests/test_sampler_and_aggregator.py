import numpy as np
import pytest
import torch

import zoo
from zoo_core.inference.aggregators import aggregator_named
from zoo_core.interfaces import Level
from zoo_core.registry import installed
from zoo_core.testing import write_phantom


def compute_solver_error(step_count):
    """Return the sampler's error on Gaussian data, for which the ODE has a closed-form solution."""
    data_variance = 0.04
    signals = [*1 / (1 + np.exp(-np.linspace(-4, 6, step_count + 1))), 1]
    schedule = [Level(t, signals[t], signals[t + 1]) for t in range(step_count + 1)]
    variances = [signal * data_variance + 1 - signal for signal in signals]
    inputs = []

    def denoise(x, t):
        inputs.append(x.item())
        return signals[t] ** 0.5 * data_variance / variances[t] * x

    sampler = installed().resolve("sampler", "multistep")()
    list(sampler(denoise, torch.ones(1, dtype=torch.float64), schedule))
    return abs(inputs[-1] - (variances[step_count] / variances[0]) ** 0.5)


def test_multistep_sampler_converges_at_second_order():
    assert compute_solver_error(80) / compute_solver_error(160) == pytest.approx(4, abs=0.5)


@pytest.mark.parametrize(
    ("probabilities", "expected"), [([0.0, 0.8, 0.6, 1.0], 0.7), ([0.2, 0.6], 0.4), ([0.3], 0.3)]
)
def test_trimmed_mean_drops_extremes_but_keeps_one_member(probabilities, expected):
    fused = aggregator_named("trimmed-mean")(torch.tensor(probabilities)[:, None])
    assert fused.item() == pytest.approx(expected)


def test_diffbts_runs_with_the_example_sampler_and_aggregator(tmp_path):
    case = write_phantom(tmp_path / "case", shape=(48, 48, 40))
    model = zoo.load("diffbts-brats21", sampler="multistep", steps=4, fusion="trimmed-mean")
    actual = model.predict(case, check_content=False).volumes_ml["wt"]
    expected = zoo.load("diffbts-brats21").predict(case, check_content=False).volumes_ml["wt"]
    assert actual == pytest.approx(expected, rel=0.1) and expected > 0
