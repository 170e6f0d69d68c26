"""Classify each volume of a scan, with classes for images that are none of the four sequences.

The classifier is a perceptron with one hidden layer. Its input is the volume's own features and
its pairwise features with the scan's other sequences.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from zoo.preprocessing.quality_control.features import SINGLE_FEATURE_COUNT
from zoo_core.names import SEQUENCES

# Written by scripts/fit_sequence_classifier.py.
WEIGHTS_PATH = Path(__file__).with_name("modality_classifier.json")

# The classes that no model can segment, each with its description for messages.
UNSUPPORTED_MODALITIES = {
    "dwi": "a diffusion-weighted image",
    "adc": "an ADC map",
    "swi": "a susceptibility-weighted image",
    "ct": "a CT",
    "object": "a test object or noise",
}
CLASSES = (*SEQUENCES, *UNSUPPORTED_MODALITIES)
# One more output: the log-odds that the image is a phantom from `zoo_core.testing`.
PHANTOM = "phantom"

# The log-odds against a volume's name from which it is rejected. A FLAIR resembles a DWI, but
# needs less evidence beside a T2, whose lesions it has to show.
MISMATCH_LOG_ODDS, FLAIR_WITH_T2_MISMATCH_LOG_ODDS = 5.0, 3.5

Logits = Mapping[str, float]  # by class, and `PHANTOM`


def build_modality_features(
    single: np.ndarray, pairwise: np.ndarray, index: int, context: Mapping[str, int]
) -> np.ndarray:
    """Return the classifier's input vector for one volume.

    Args:
        single: (N, F) features of each volume, from `compute_sequence_features`.
        pairwise: (N, N, G) features of each pair of volumes.
        index: The volume to classify.
        context: The index of each other volume to compare it with, by sequence name.
    """
    relations = np.zeros((len(SEQUENCES), 2 * pairwise.shape[-1] + 1))
    for name, other in context.items():
        relations[SEQUENCES.index(name)] = [*pairwise[index, other], *pairwise[other, index], 1]
    return np.concatenate([single[index], relations.ravel()])


def classify_modality(features: np.ndarray, weights: Sequence[np.ndarray] = ()) -> Logits:
    """Return the logit of each class for the input `features`, by default with shipped weights."""
    hidden_weights, hidden_bias, output_weights, output_bias = weights or _load_weights()
    hidden = np.tanh(hidden_weights @ features + hidden_bias)
    outputs = output_weights @ hidden + output_bias
    return dict(zip((*CLASSES, PHANTOM), outputs.tolist(), strict=True))


def get_top_class(logits: Logits) -> str:
    """Return the most probable of `CLASSES`."""
    return max(CLASSES, key=lambda name: logits[name])


def detect_modality_mismatch(
    features: np.ndarray, name: str, context: Collection[str], weights: Sequence[np.ndarray] = ()
) -> tuple[float, str] | None:
    """Return the log-odds against `name` and the most probable class, if they are conclusive.

    Args:
        features: The volume's result of `build_modality_features`.
        name: The sequence that the volume is given as.
        context: The names of the sequences that `features` compares it with.
        weights: Replace the shipped weights.
    """
    logits = classify_modality(features, weights)
    log_odds = compute_mismatch_log_odds(logits, name)
    is_flair_with_t2 = name == "flair" and "t2" in context
    if log_odds < (FLAIR_WITH_T2_MISMATCH_LOG_ODDS if is_flair_with_t2 else MISMATCH_LOG_ODDS):
        return None
    # Slight misregistration also changes the pairwise features, so the volume alone must agree.
    without_context = features.copy()
    without_context[SINGLE_FEATURE_COUNT:] = 0
    if compute_mismatch_log_odds(classify_modality(without_context, weights), name) < 0:
        return None
    return log_odds, get_top_class(logits)


def compute_mismatch_log_odds(logits: Logits, name: str) -> float:
    """Return the log-odds that a volume is not the sequence `name`. T1 and T1ce count as one."""
    accepted = ("t1", "t1ce") if name in ("t1", "t1ce") else (name,)
    mismatch = np.logaddexp.reduce([logits[key] for key in CLASSES if key not in accepted])
    return float(mismatch - np.logaddexp.reduce([logits[key] for key in accepted]))


@cache
def _load_weights() -> list[np.ndarray]:
    return [np.array(array) for array in json.loads(WEIGHTS_PATH.read_bytes())]
