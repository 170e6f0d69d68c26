"""Score every assignment of sequence names to a scan's volumes, by logistic regression."""

import json
from collections.abc import Sequence
from functools import cache
from itertools import permutations
from pathlib import Path

import numpy as np

from zoo_core.names import SEQUENCES

# Written by scripts/fit_sequence_classifier.py.
WEIGHTS_PATH = Path(__file__).with_name("sequence_classifier.json")


def build_assignment_features(
    single: np.ndarray, pairwise: np.ndarray, names: Sequence[str]
) -> np.ndarray:
    """Return one vector of the results of `compute_sequence_features`, laid out by `names`.

    Its dot product with the weights is the log-odds that the volumes have these names. The last
    entries indicate which sequences are present, and act as intercepts.
    """
    channels, count = [SEQUENCES.index(name) for name in names], len(SEQUENCES)
    by_channel = np.zeros((count, single.shape[-1]))
    by_channel[channels] = single
    by_pair = np.zeros((count, count, pairwise.shape[-1]))
    by_pair[np.ix_(channels, channels)] = pairwise
    off_diagonal = by_pair[~np.eye(count, dtype=bool)]
    present = np.isin(range(count), channels)
    return np.concatenate([by_channel.ravel(), off_diagonal.ravel(), present])


def score_sequence_assignments(
    single: np.ndarray, pairwise: np.ndarray
) -> dict[tuple[str, ...], float]:
    """Return the log-odds, up to a constant, of each way to give the volumes distinct names."""
    weights = _load_weights()[min(len(single), 3) - 1]
    return {
        names: float(build_assignment_features(single, pairwise, names) @ weights)
        for names in permutations(SEQUENCES, len(single))
    }


@cache
def _load_weights() -> np.ndarray:
    """Return one row of weights each for one sequence, for two, and for three or four."""
    return np.array(json.loads(WEIGHTS_PATH.read_bytes()))
