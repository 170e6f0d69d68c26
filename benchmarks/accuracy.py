"""The accuracy tables of the manual: python benchmarks/accuracy.py TABLE LABELLED_CASES"""

import argparse
import itertools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import zoo
from zoo.datasets.label_conventions import find_labelled_cases
from zoo.training.validation import validate_model
from zoo_core.cases import Case
from zoo_core.checkpoints.config import ALL
from zoo_core.images.overlap import compute_dice
from zoo_core.inference.aggregators import aggregator_named

CHOQUET_MEMBERS = [f"choquet-brats21-{variant}" for variant in ("channel", "width", "related")]


def compute_region_dice(probabilities: torch.Tensor, reference: torch.Tensor) -> list[float]:
    """Return the Dice of WT, TC and ET, each region including the ones within it."""
    masks = np.logical_or.accumulate(probabilities.numpy()[::-1] > 0.5)[::-1]
    return list(map(compute_dice, masks, reference.numpy(), strict=True))


def tabulate_sampling(cases: list[Case]) -> Iterator[str]:
    """Give DiffBTS's mean Dice by steps and sampler, with and without step fusion."""
    yield "| Steps | Sampler | Dice, fused | Dice, last step |\n|---|---|---|---|"
    for steps, sampler in itertools.product((1, 4, 10), ("ddim", "ebg")):
        cells = []
        for fusion in ("step-uncertainty", None):
            model = zoo.load("diffbts-brats21", steps=steps, sampler=sampler, fusion=fusion)
            cells.append(f"{validate_model(model, cases, [ALL])[0].mean:.4f}")
        yield f"| {steps} | {sampler} | {' | '.join(cells)} |"


def tabulate_ensembles(cases: list[Case]) -> Iterator[str]:
    """Give the Dice of members and aggregators. Aggregators are fitted leave-one-out."""
    names = [*CHOQUET_MEMBERS, "diffbts-brats21", "pgrnet-brats21"]
    member_counts = {"three U-Nets": len(CHOQUET_MEMBERS), "all five": len(names)}
    scores: dict[str, list[list[float]]] = defaultdict(list)
    examples = list(zoo.ensemble(names).iter_fit_examples(cases))
    for index, (members, reference) in enumerate(examples):
        for name, probabilities in zip(names, members, strict=True):
            scores[name].append(compute_region_dice(probabilities, reference))
        others = examples[:index] + examples[index + 1 :]
        for label, count in member_counts.items():
            fit_examples = [(stack[:count], target) for stack, target in others]
            for name in ("mean", "vote", "choquet"):
                fused = aggregator_named(name).fit(fit_examples)(members[:count])
                scores[f"{name} of {label}"].append(compute_region_dice(fused, reference))
    yield "| Model | WT | TC | ET | Mean |\n|---|---|---|---|---|"
    for label, rows in scores.items():
        means = [*np.mean(rows, 0), np.mean(rows)]
        yield f"| {label} | {' | '.join(f'{mean:.4f}' for mean in means)} |"


if __name__ == "__main__":
    tables = {"sampling": tabulate_sampling, "ensembles": tabulate_ensembles}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("data", type=Path)
    arguments = parser.parse_args()
    for line in tables[arguments.table](find_labelled_cases([arguments.data], None)):
        print(line, flush=True)
