"""Surface Dice against surface-distance, and BraTS 2024 against a reference implementation.

That implementation follows metrics_GLI.py in rachitsaluja/BraTS-2024-Metrics, at commit 9e8879a.
"""

import nibabel as nib
import numpy as np
import pytest
import surface_distance
from hypothesis import given, settings
from hypothesis import strategies as st
from medpy.metric import binary as medpy
from scipy import ndimage

import zoo
from zoo.metrics.protocols import get_protocol

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

LABELS = {"wt": (1, 2, 3), "tc": (1, 3), "et": (3,), "netc": (1,), "snfh": (2,), "rc": (4,)}
CONNECTING_TISSUES = {"netc": "et rc", "et": "netc rc", "rc": "et netc", "snfh": "et rc netc"}
CONNECTIVITY_18 = ndimage.generate_binary_structure(3, 2)
CUBE = np.s_[10:20, 10:20, 10:20]
seeds = st.integers(0, 2**32 - 1)


def make_labels(*parts, shape=(64, 40, 40)):
    labels = np.zeros(shape, np.uint8)
    for part, label in parts:
        labels[part] = label
    return labels


def score_labels(prediction, reference, spacing=(1, 1, 1)):
    pair = (
        {r: np.isin(labels, LABELS[r]) for r in ("wt", "tc", "et", "rc")}
        for labels in (prediction, reference)
    )
    return get_protocol("brats2024").score_case(*pair, spacing)


def dilate_mask(mask, region):
    return ndimage.binary_dilation(mask, CONNECTIVITY_18, 5 if region in ("netc", "rc") else 3)


def find_reference_lesions(labels, is_prediction):
    """Return the mask of each lesion, by region."""
    groups = {}
    for region, values in LABELS.items():
        mask = np.isin(labels, values)
        components, count = ndimage.label(dilate_mask(mask, region).T, np.ones((3, 3, 3)))
        masks = [mask & (n == components.T) for n in range(1, count + 1)]
        max_removed = (10 if region == "et" else 20) if is_prediction else 0
        groups[region] = [mask for mask in masks if mask.sum() > max_removed]
    merged = dict(groups)
    for region, others in CONNECTING_TISSUES.items():
        for other in others.split():
            partners = {}
            for n, mask in enumerate(merged[region]):
                adjacent = ndimage.binary_dilation(mask, CONNECTIVITY_18)
                key = next((k for k, m in enumerate(groups[other]) if (m & adjacent).any()), -1 - n)
                partners[key] = partners.get(key, False) | mask
            merged[region] = list(partners.values())
    return merged


def iter_reference_scores(prediction, reference, spacing):
    predicted, lesions = (
        find_reference_lesions(prediction, True),
        find_reference_lesions(reference, False),
    )
    for region in LABELS:
        rows, matched = [], set()
        for lesion in lesions[region]:
            matches = [
                n
                for n, m in enumerate(predicted[region])
                if (m & dilate_mask(lesion, region)).any()
            ]
            matched |= set(matches)
            if lesion.sum() * np.prod(spacing) <= (10 if region == "et" else 20):
                continue
            if not matches:
                rows.append((0, 337, 0))
                continue
            match = np.any([predicted[region][n] for n in matches], axis=0)
            distances = surface_distance.compute_surface_distances(lesion, match, spacing)
            directions = [(match, lesion), (lesion, match)]
            nsd = [np.mean(medpy.__surface_distances(*pair, spacing) <= 1) for pair in directions]
            hd95 = surface_distance.compute_robust_hausdorff(distances, 95)
            rows.append((medpy.dc(match, lesion), hd95, np.mean(nsd)))
        rows += [(0, 337, 0)] * (len(predicted[region]) - len(matched))
        yield region, np.mean(rows or [(1, 0, 1)], axis=0)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(seeds, st.sampled_from([(1, 1, 1), (0.5, 1, 2)]))
def test_lesion_scores_match_reference_implementation(seed, spacing):
    rng = np.random.default_rng(seed)

    def iter_random_boxes(count):
        for _ in range(count):
            sides = rng.integers(1, 6, 3) * [rng.choice([1, 6]), 1, 1]
            corner = rng.integers(0, (56, 22, 8))
            yield tuple(map(slice, corner, corner + sides, strict=True)), rng.integers(1, 5)

    shared, shape = list(iter_random_boxes(9)), (60, 26, 12)
    prediction = np.roll(
        make_labels(*shared, *iter_random_boxes(3), shape=shape), rng.integers(2), 1
    )
    reference = make_labels(*shared, *iter_random_boxes(3), shape=shape)
    scores = score_labels(prediction, reference, spacing)
    for region, expected in iter_reference_scores(prediction, reference, spacing):
        actual = [scores[region][f"lesion_{name}"] for name in ("dice", "hd95", "nsd_10")]
        assert actual == pytest.approx(expected, abs=1e-4), region


@pytest.mark.parametrize(
    ("extra", "region", "expected"),
    [
        ([(np.s_[40:50, 30, 30], 3)], "et", (1, 0)),  # ten voxels are removed
        ([(np.s_[40:51, 30, 30], 3)], "et", (0.5, 168.5)),
        ([(np.s_[40:60, 30, 30], 3)], "wt", (1, 0)),  # and twenty of another region
        ([(np.s_[40:46, 30, 30], 3), (np.s_[52:58, 30, 30], 3)], "et", (0.5, 168.5)),  # one group
        ([(np.s_[40:50, 30:35, 30], 4)], "rc", (0, 337)),
    ],
)
def test_small_predictions_are_removed_and_the_penalty_is_337(extra, region, expected):
    scores = score_labels(make_labels((CUBE, 3), *extra), make_labels((CUBE, 3)))[region]
    assert (scores["lesion_dice"], scores["lesion_hd95"]) == expected


def test_enhancement_around_one_cavity_is_one_lesion():
    ends = [(np.s_[5:10, 10:15, 10:15], 3), (np.s_[40:45, 10:15, 10:15], 3)]
    separate, merged = make_labels(*ends), make_labels(*ends, (np.s_[10:40, 10:15, 10:15], 4))
    assert [
        score_labels(labels, labels)["et"]["lesions_found"] for labels in (separate, merged)
    ] == [2, 1]


def test_directories_are_scored_on_six_regions_and_compared(tmp_path):
    truth = make_labels((np.s_[5:25, 5:25, 5:25], 2), (CUBE, 3), (np.s_[40:50, 10:20, 10:20], 4))
    for directory, labels in (("truth", truth), ("one", np.roll(truth, 2, 0)), ("two", truth)):
        (tmp_path / directory).mkdir()
        for case in ("a",) if directory == "two" else ("a", "b"):
            nib.Nifti1Image(labels, np.eye(4)).to_filename(tmp_path / directory / f"{case}.nii.gz")
    conventions = {"prediction_labels": "brats2024", "reference_labels": "brats2024"}
    directories = [tmp_path / "one", tmp_path / "two"]
    comparison = zoo.evaluate(
        directories, tmp_path / "truth", "brats2024", tolerance_mm=2, **conventions
    )
    first, second = comparison.evaluations
    assert list(first.summary) == list(LABELS) and not first.warnings
    assert (first.cases["a"]["rc"]["dice"], first.cases["a"]["rc"]["surface_dice"]) == (0.8, 1)
    assert second.cases["b"]["netc"]["lesion_hd95"] == 337  # the penalty for a missing prediction
    assert (
        "SNFH" in repr(comparison)
        and "within 2 mm" in repr(first)
        and comparison.to_csv(tmp_path / "s.csv")
    )


@settings(max_examples=25, deadline=None, derandomize=True)
@given(seeds, st.tuples(*[st.floats(0.3, 4)] * 3), st.floats(0.01, 5) | st.just(1))
def test_surface_dice_matches_surface_distance(seed, spacing, tolerance):
    rng = np.random.default_rng(seed)
    fields = (ndimage.gaussian_filter(rng.random((18, 15, 12)), rng.uniform(0, 3)) for _ in "ab")
    a, b = (field >= np.quantile(field, rng.uniform(0.5, 1)) for field in fields)
    distances = surface_distance.compute_surface_distances(b, a, spacing)
    expected = surface_distance.compute_surface_dice_at_tolerance(distances, tolerance)
    scores = get_protocol("brats2023", tolerance).score(a, b, spacing)["surface_dice"]
    assert scores == pytest.approx(expected, abs=1e-4)
