"""Fit one of quality control's two classifiers, and measure it on cases that it was not fitted on.

    python scripts/fit_sequence_classifier.py modality TRAIN... --test VAL... --cache DIRECTORY
    python scripts/fit_sequence_classifier.py assignment TRAIN... --test VAL... --cache DIRECTORY

`assignment` is a logistic regression over the ways to name a case's sequences, which detects
swaps. `modality` classifies one volume, and is also fitted on simulated modalities and phantoms.
"""

import argparse
import json
from collections import Counter
from dataclasses import replace
from itertools import combinations, permutations
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from scipy.ndimage import uniform_filter1d
from scipy.optimize import minimize
from scipy.special import log_softmax

from modality_samples import (
    LabelledScan,
    Sample,
    make_dwi_samples,
    make_modality_samples,
    make_phantom_scans,
)
from simulated_modalities import (
    BLACK_LEVEL,
    simulate_rescan,
)
from zoo.datasets.discovery import find_cases
from zoo.preprocessing.quality_control import modality_classifier, sequence_classifier, validator
from zoo.preprocessing.quality_control.enhancement import lacks_enhancement
from zoo.preprocessing.quality_control.features import (
    DownsampledScan,
    compute_sequence_features,
    downsample_scan,
    make_downsampled_scan,
)
from zoo.preprocessing.quality_control.modality_classifier import (
    CLASSES,
    build_modality_features,
    detect_modality_mismatch,
)
from zoo.preprocessing.quality_control.sequence_classifier import build_assignment_features
from zoo.preprocessing.scan import read_scan
from zoo_core.names import SEQUENCES

FOLD_COUNT = 5
ASSIGNMENT_PENALTY, MODALITY_PENALTY = 0.008, 1e-4  # L2
SEQUENCE_COUNT_GROUPS = ((1,), (2,), (3, 4))  # Each group shares its assignment weights.
HIDDEN_SIZE = 32
PHANTOM_COUNT = 60

LOOK_ALIKES = (("dwi", "flair"), ("adc", "t2"))  # These have their own rows in the report.

Cell = tuple[str, str, str]  # of a confusion matrix: the context, the input and the answer
CaseFeatures = tuple[list[str], np.ndarray, np.ndarray]  # names, single and pairwise features


def read_scans(directories: list[str], cache_directory: Path) -> list[LabelledScan]:
    """Return the downsampled cases in `directories`. Each is read once, and cached by case ID."""
    scans = []
    for case in find_cases(directories) if directories else []:
        path = cache_directory / f"{case.id}.npz"
        if not path.exists():
            scan = read_scan(case, accepts=[frozenset(case.sequences)], check_content=False)
            blocks = downsample_scan(scan.volumes, scan.foreground)
            names, means, masks = list(scan.volumes), blocks.values, blocks.foreground
            np.savez(path, names=names, means=means, foreground=masks, block_mm=blocks.block_mm)
        with np.load(path) as file:
            blocks = make_downsampled_scan(file["means"], file["foreground"], int(file["block_mm"]))
            scans.append(LabelledScan(file["names"].tolist(), blocks))
    return scans


def fit_modality_classifier(samples: list[Sample]) -> list[np.ndarray]:
    """Return the weights and biases of both layers, with the input's standardisation folded in."""
    torch.manual_seed(0)
    features = np.array([sample.features for sample in samples], np.float32)
    mean, scale = features.mean(axis=0), features.std(axis=0).clip(1e-6)
    inputs = torch.from_numpy((features - mean) / scale)
    targets = torch.tensor([CLASSES.index(sample.label) for sample in samples])
    is_phantom = torch.tensor([float(sample.is_phantom) for sample in samples])
    hidden = torch.nn.Linear(len(mean), HIDDEN_SIZE)
    output = torch.nn.Linear(HIDDEN_SIZE, len(CLASSES) + 1)
    network = torch.nn.Sequential(hidden, torch.nn.Tanh(), output)
    optimiser = torch.optim.Adam(network.parameters(), weight_decay=MODALITY_PENALTY)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=3000)
    for _ in range(schedule.total_steps):
        batch = torch.randint(len(inputs), (256,))
        # Input noise keeps the network from relying on details of the simulation.
        noisy = inputs[batch] + 0.3 * torch.randn(len(batch), len(mean))
        optimiser.zero_grad()
        logits = network(noisy)
        loss = F.cross_entropy(logits[:, :-1], targets[batch])
        loss += F.binary_cross_entropy_with_logits(logits[:, -1], is_phantom[batch])
        loss.backward()
        optimiser.step()
        schedule.step()
    weights, bias, *last = (p.detach().numpy().astype(float) for p in network.parameters())
    return [array.round(3) for array in (weights / scale, bias - weights / scale @ mean, *last)]


def count_modality_answers(samples: list[Sample], weights: list[np.ndarray]) -> Counter[Cell]:
    """Return the confusion matrices of a volume alone, and beside two or three sequences."""
    counts: Counter[Cell] = Counter()
    for features, label, given_as, context, is_degraded, is_phantom in samples:
        if len(context) == 1 or {label, given_as} == {"t1", "t1ce"}:
            continue  # `count_enhancement_alarms` covers the latter.
        if label == given_as:
            row = "correct phantom" if is_phantom else "correct real"
            row += ", degraded" if is_degraded else ""
        elif label in SEQUENCES:
            row = "another of the four"
        else:
            row = f"{label} as {given_as}" if (label, given_as) in LOOK_ALIKES else label
        mismatch = detect_modality_mismatch(features, given_as, context, weights)
        answer = mismatch[1] if mismatch else "accepted"
        answer = "another of the four" if answer in SEQUENCES else answer
        counts["in context" if context else "alone", row, answer] += 1
    return counts


def count_enhancement_alarms(
    cases: list[LabelledScan], weights: list[np.ndarray], rng: np.random.Generator
) -> Counter[str]:
    """Count how often a real T1ce, and a second scan of the T1, are taken to lack enhancement."""
    counts: Counter[str] = Counter()
    for names, scan, _ in cases:
        if names[:2] != ["t1", "t1ce"]:
            continue
        rescan = simulate_rescan(scan.values[0], scan.foreground[0], rng)
        values = np.array([*scan.values, rescan], np.float32)
        extended = make_downsampled_scan(values, scan.foreground[[*range(len(names)), 0]], 3)
        features = compute_sequence_features(extended)
        context = {name: names.index(name) for name in names[2:]}
        for kind, index in (("T1ce", 1), ("repeated T1", len(names))):
            vector = build_modality_features(*features, index, context)
            logits = modality_classifier.classify_modality(vector, weights)
            counts[kind] += 1
            for condition, t1_index in (("with a T1", 0), ("without a T1", None)):
                is_flagged = lacks_enhancement(extended, index, t1_index, logits)
                counts[f"{kind} flagged, {condition}"] += is_flagged
    return counts


def run_modality(train: list[LabelledScan], test: list[LabelledScan]) -> list[np.ndarray]:
    """Cross-validate the modality classifier by case, test it, and return the final weights."""
    rng = np.random.default_rng(0)
    cases = [*train, *make_phantom_scans(PHANTOM_COUNT, rng)]
    dwi_rng = np.random.default_rng(1)
    samples = [
        [*make_modality_samples(case, rng), *make_dwi_samples(case, dwi_rng)]
        for case in (*cases, *test)
    ]
    folds = [range(fold, len(cases), FOLD_COUNT) for fold in range(FOLD_COUNT)]
    answers: Counter[Cell] = Counter()
    alarms: Counter[str] = Counter()
    # The last split holds out the test cases, and its weights are the result.
    for held_out in [*folds, range(len(cases), len(samples))]:
        fitted_on = [index for index in range(len(cases)) if index not in held_out]
        weights = fit_modality_classifier([sample for i in fitted_on for sample in samples[i]])
        for index in held_out:
            answers.update(count_modality_answers(samples[index], weights))
        held_out_cases = [[*cases, *test][index] for index in held_out]
        real_cases = [case for case in held_out_cases if not case.is_phantom]
        alarms.update(count_enhancement_alarms(real_cases, weights, rng))
    for cell, count in [*sorted(answers.items()), *alarms.items()]:
        print(cell, count)
    return weights


def build_assignment_design(cases: list[CaseFeatures], sequence_count: int) -> np.ndarray:
    """Return (subsets, assignments, weights) features, with the correct assignment first."""
    rows = []
    for names, single, pairwise in cases:
        for subset in combinations(range(len(names)), sequence_count):
            correct = tuple(names[index] for index in subset)
            assignments = sorted(permutations(SEQUENCES, sequence_count), key=correct.__ne__)
            features = single[list(subset)], pairwise[np.ix_(subset, subset)]
            rows.append([build_assignment_features(*features, names) for names in assignments])
    return np.array(rows, np.float32)


def fit_assignment_classifier(cases: list[CaseFeatures], counts: tuple[int, ...]) -> np.ndarray:
    """Return the weights for subsets that have any of these `counts` of sequences."""
    design = np.concatenate([build_assignment_design(cases, count) for count in counts])
    scale = design.std(axis=(0, 1)).clip(1e-6)
    design = design / scale
    flat, correct_mean = design.reshape(-1, len(scale)), design[:, 0].mean(axis=0)

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = (flat @ weights.astype(np.float32)).reshape(len(design), -1)
        log_probabilities = log_softmax(logits, axis=1)
        expected = np.exp(log_probabilities).ravel() @ flat / len(design)
        loss = -log_probabilities[:, 0].mean() + ASSIGNMENT_PENALTY * weights @ weights / 2
        return loss, expected - correct_mean + ASSIGNMENT_PENALTY * weights

    result = minimize(compute_loss_and_gradient, np.zeros(len(scale)), jac=True, method="L-BFGS-B")
    return (result.x / scale).round(3)


def add_acquisition_artefacts(scan: DownsampledScan, rng: np.random.Generator) -> DownsampledScan:
    """Return `scan` with a bias field, noise and, in some of its sequences, thick slices."""
    axes = np.meshgrid(*(np.linspace(-1, 1, size) for size in scan.depth.shape), indexing="ij")
    basis = np.stack([*axes, *(axis**2 for axis in axes)])
    values = scan.values.copy()
    for channel in values:
        if rng.random() < 0.6:
            channel += 0.7 * (uniform_filter1d(channel, 3, rng.integers(3)) - channel)
        bias_field = np.exp(np.tensordot(rng.normal(0, 0.06, len(basis)), basis, 1))
        noise = rng.normal(0, rng.uniform(0, 0.2), channel.shape)
        channel[:] = (channel - BLACK_LEVEL) * bias_field + noise
    return replace(scan, values=values)


def run_assignment(train: list[LabelledScan], test: list[LabelledScan]) -> list[np.ndarray]:
    """Fit the assignment weights on `train`, with and without artefacts, and report on `test`."""
    rng = np.random.default_rng(0)
    scans = [(names, scan) for names, scan, _ in train]
    scans += [(names, add_acquisition_artefacts(scan, rng)) for names, scan, _ in train]
    train_features = [(names, *compute_sequence_features(scan)) for names, scan in scans]
    weights = [fit_assignment_classifier(train_features, group) for group in SEQUENCE_COUNT_GROUPS]
    test_features = [(names, *compute_sequence_features(scan)) for names, scan, _ in test]
    for count, threshold in validator.SWAP_ERROR_THRESHOLDS.items():
        design = build_assignment_design(test_features, count)
        if len(design):
            scores = design @ weights[min(count, 3) - 1]
            rejected = scores.max(axis=1, keepdims=True) - scores >= threshold
            print(
                f"{count} sequences: rejected {rejected[:, 0].sum()} of {len(scores)} correct "
                f"assignments, and {rejected[:, 1:].mean():.1%} of wrong ones"
            )
    return weights


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit a classifier of quality control.")
    parser.add_argument("classifier", choices=["assignment", "modality"])
    parser.add_argument("train", nargs="+", help="Directories of correctly named cases.")
    parser.add_argument("--test", nargs="+", default=[], help="Cases that are only measured.")
    parser.add_argument("--cache", type=Path, required=True, help="Holds the downsampled cases.")
    arguments = parser.parse_args()

    arguments.cache.mkdir(parents=True, exist_ok=True)
    train = read_scans(arguments.train, arguments.cache)
    test = read_scans(arguments.test, arguments.cache)
    if arguments.classifier == "assignment":
        weights, path = run_assignment(train, test), sequence_classifier.WEIGHTS_PATH
    else:
        weights, path = run_modality(train, test), modality_classifier.WEIGHTS_PATH
    path.write_text(json.dumps([array.tolist() for array in weights], allow_nan=False) + "\n")


if __name__ == "__main__":
    main()
