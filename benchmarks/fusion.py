"""Fitting and applying the Choquet integral, on real probability maps of six members."""

import tracemalloc
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import zoo
from harness import Row, Setup, measure_seconds
from zoo_choquet_ensemble.aggregator import Choquet
from zoo_choquet_ensemble.measure import solve_sugeno_lambda

CHOQUET_MEMBERS = [f"choquet-brats21-{variant}" for variant in ("channel", "width", "related")]


def integrate_by_sorting(members: Tensor, fitted: Choquet) -> Tensor:
    """Return the Choquet integral of (members, regions, ...) by sorting at every voxel."""
    assert fitted.measures
    fused = []
    for region, measure in enumerate(fitted.measures):
        values, order = members[:, region].sort(0, descending=True)
        densities, sugeno_lambda = (
            torch.tensor(measure.densities)[order],
            solve_sugeno_lambda(measure.densities),
        )
        total, weight = torch.zeros_like(values[0]), torch.zeros_like(values[0])
        for rank in range(len(values)):
            weight += densities[rank] * (1 + sugeno_lambda * weight)
            total += weight * (values[rank] - (values[rank + 1] if rank + 1 < len(values) else 0))
        fused.append(total)
    return torch.stack(fused)


def time_choquet(setup: Setup) -> Iterator[Row]:
    """Time fitting the measure, and the integral beside the dense sort."""
    cases = setup.list_cases()
    plain = zoo.load("diffbts-brats21", device=setup.device, fast=False)  # nowhere exactly zero
    ensemble = zoo.ensemble(
        [*CHOQUET_MEMBERS, "diffbts-brats21", "pgrnet-brats21", plain], device=setup.device
    )
    examples = list(ensemble.iter_fit_examples([cases[len(cases) // 2], cases[-1]]))
    unfitted, peaks, durations = Choquet(), [], []
    for repeats in (2, 20):
        durations.append(measure_seconds(partial(unfitted.fit, examples * repeats)) / (2 * repeats))
        tracemalloc.start()
        unfitted.fit(examples * repeats)
        peaks.append(tracemalloc.get_traced_memory()[1] / 1e6)
        tracemalloc.stop()
    note = f"NumPy's peak memory: {peaks[0]:.0f} MB for 4 cases, {peaks[1]:.0f} MB for 40"
    yield Row("Choquet fit, six members, for each case", durations[1], note=note)

    fitted = Choquet(density_sum=1.5).fit(examples)
    for size, (members, _) in zip(("median", "largest"), examples, strict=True):
        duration = measure_seconds(partial(fitted, members), repeats=5)
        baseline = measure_seconds(partial(integrate_by_sorting, members, fitted))
        max_difference = (fitted(members) - integrate_by_sorting(members, fitted)).abs().max()
        note = f"against a dense sort; they differ by at most {max_difference:.0e}"
        yield Row(f"Choquet fusion, six members, {size} tumour", duration, baseline, note)
