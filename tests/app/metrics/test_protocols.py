"""The metrics against official BraTS values, and against the libraries of the official scorers."""

import numpy as np
import pytest
import surface_distance
from hypothesis import given, settings
from hypothesis import strategies as st
from medpy.metric import binary as medpy
from scipy import ndimage
from scipy.stats import bootstrap

from zoo.datasets.label_conventions import infer_label_conventions
from zoo.datasets.mask_discovery import find_masks
from zoo.metrics import statistics, surface_elements
from zoo.metrics.protocols import PROTOCOLS
from zoo.metrics.surface_distance import Surfaces, compute_pooled_hd95
from zoo.outputs.mask_loading import read_regions
from zoo_core.images.geometry import compute_bounding_box

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

BRATS_2023, BRATS_2020 = PROTOCOLS["brats2023"], PROTOCOLS["brats2020"]
SPACING = (1.0, 1.0, 1.0)
LARGE_BOX, SMALL_BOX = np.s_[10:20, 10:20, 10:20], np.s_[40:45, 40:45, 40:42]
DIAGONAL = 64 * 3**0.5

seeds = st.integers(0, 2**32 - 1)
spacings = st.tuples(*[st.floats(0.3, 6)] * 3)


def make_mask(*parts, shape=(64, 64, 64)):
    result = np.zeros(shape, bool)
    for part in parts:
        result[part] = True
    return result


def make_random_masks(seed, shape=(22, 19, 14), max_fraction=0.5):
    """Return two random masks, with components of any size that may touch the image border."""
    rng = np.random.default_rng(seed)
    fields = [ndimage.gaussian_filter(rng.random(shape), rng.uniform(0, 3)) for _ in range(2)]
    return [field >= np.quantile(field, 1 - rng.uniform(0, max_fraction)) for field in fields]


def compute_official_hd95(prediction, reference, spacing):
    distances = surface_distance.compute_surface_distances(reference, prediction, spacing)
    return surface_distance.compute_robust_hausdorff(distances, 95)


# From the unmodified 2023 scorer and MedPy 0.5.2. Where MedPy is undefined, 2020 took the diagonal.
@pytest.mark.parametrize(
    ("reference", "prediction", "expected"),
    [
        ([LARGE_BOX], [np.s_[12:22, 10:20, 10:20]], (0.8, 2, 2, 0.8, 2)),
        ([LARGE_BOX], [LARGE_BOX, (50, 50, 50)], (0.9995, 0, 0, 0.5, 187)),
        (
            [LARGE_BOX],
            [LARGE_BOX, np.s_[40:44, 40:44, 40:44]],
            (0.9690, 37.2192, 38.7427, 0.5, 187),
        ),
        ([LARGE_BOX, SMALL_BOX], [LARGE_BOX], (0.9756, 0, 38.6911, 1, 0)),
        ([LARGE_BOX, SMALL_BOX, (40, 40, 42)], [LARGE_BOX], (0.9751, 0, 38.6911, 0.5, 187)),
        ([LARGE_BOX, np.s_[26:36, 10:20, 10:20]], [LARGE_BOX], (0.6667, 16, 16, 0.6667, 16)),
        ([LARGE_BOX, np.s_[27:37, 10:20, 10:20]], [LARGE_BOX], (0.6667, 17, 17, 0.5, 187)),
        ([LARGE_BOX], [], (0, DIAGONAL, 374, 0, 374)),
        ([], [LARGE_BOX], (0, DIAGONAL, 374, 0, 374)),
        ([SMALL_BOX], [], (0, DIAGONAL, 374, 1, 0)),
        ([], [], (1, 0, 0, 1, 0)),
    ],
)
def test_scores_match_official_values(reference, prediction, expected):
    scores_2023, scores_2020 = (
        protocol.score(make_mask(*prediction), make_mask(*reference), SPACING)
        for protocol in (BRATS_2023, BRATS_2020)
    )
    actual = (
        scores_2023["dice"],
        scores_2020["hd95"],
        scores_2023["hd95"],
        scores_2023["lesion_dice"],
        scores_2023["lesion_hd95"],
    )
    assert actual == pytest.approx(expected, abs=1e-4)
    assert (
        scores_2023["penalised"]
        == scores_2020["penalised"]
        == (bool(reference) != bool(prediction))
    )


def test_the_2020_penalty_is_the_diagonal_of_the_uncropped_image():
    full = (240, 240, 155)
    scores = BRATS_2020.score(make_mask(shape=full), make_mask(LARGE_BOX, shape=full), (2, 2, 2))
    assert scores["hd95"] == pytest.approx(373.128664)


def test_every_surface_element_has_the_official_area():
    spacing = np.array([0.7, 1.3, 3.1])
    official = surface_distance.lookup_tables.create_table_neighbour_code_to_surface_area(spacing)
    weights = surface_distance.lookup_tables.ENCODE_NEIGHBOURHOOD_3D_KERNEL
    for official_code, area in enumerate(official):
        code = surface_elements.compute_corner_codes(weights & official_code > 0)[1, 1, 1]
        assert surface_elements.compute_element_areas(spacing)[code] == pytest.approx(area)


@settings(max_examples=60)
@given(seeds, spacings)
def test_hd95_agrees_with_both_libraries(seed, spacing):
    a, b = make_random_masks(seed)
    assert Surfaces(a, b, spacing).hd95() == pytest.approx(
        compute_official_hd95(a, b, spacing), abs=1e-4
    )
    assert compute_pooled_hd95(a, b) == pytest.approx(medpy.hd95(a, b), abs=1e-4)


def test_hd95_agrees_with_both_libraries_on_real_masks(dataset_directory):
    cases = infer_label_conventions(find_masks(dataset_directory / "val" / "brats21")[:2])
    spacing = (0.9, 1.1, 3)
    one, other = (read_regions(case).masks for case in cases)
    for region, reference in one.items():
        for prediction in (other[region], np.roll(reference, (3, -2), (0, 2))):
            # MedPy is slow on uncropped images.
            box = compute_bounding_box(prediction, reference, margin=1)
            actual = compute_pooled_hd95(prediction, reference)
            assert actual == pytest.approx(medpy.hd95(prediction[box], reference[box]), abs=1e-4)
            actual = Surfaces(prediction, reference, spacing).hd95()
            assert actual == pytest.approx(
                compute_official_hd95(prediction, reference, spacing), abs=1e-4
            )


def compute_reference_lesion_scores(
    prediction, reference, spacing, dilation_count, max_ignored_mm3
):
    def dilate_mask(lesion):
        return ndimage.binary_dilation(
            lesion, ndimage.generate_binary_structure(3, 2), dilation_count
        )

    groups, count = ndimage.label(dilate_mask(reference), np.ones((3, 3, 3)))
    components, component_count = ndimage.label(prediction, np.ones((3, 3, 3)))
    unmatched, rows = set(range(1, component_count + 1)), []
    for lesion in (reference & (groups == n + 1) for n in range(count)):
        matched_labels = set(components[dilate_mask(lesion)]) - {0}
        unmatched -= matched_labels
        match = np.isin(components, list(matched_labels))
        if lesion.sum() * np.prod(spacing) > max_ignored_mm3:
            hd95 = compute_official_hd95(match, lesion, spacing) if matched_labels else 374
            rows.append((medpy.dc(match, lesion), hd95))
    return np.mean(rows + [(0, 374)] * len(unmatched) or [(1, 0)], axis=0)


@settings(max_examples=40)
@given(seeds, spacings, st.sampled_from([("", 3, 50), ("-men", 1, 50), ("-met", 1, 2)]))
def test_lesion_scores_match_reference_implementation(seed, spacing, challenge):
    a, b = make_random_masks(seed, (36, 30, 16), max_fraction=0.03)
    scores = PROTOCOLS[f"brats2023{challenge[0]}"].score(a, b, spacing)
    expected = compute_reference_lesion_scores(a, b, spacing, *challenge[1:])
    assert [scores["lesion_dice"], scores["lesion_hd95"]] == pytest.approx(expected, abs=1e-4)


@settings(max_examples=20)
@given(seeds)
def test_rates_and_volumes_count_the_whole_image(seed):
    a, b = (np.pad(part, 6) for part in make_random_masks(seed))
    scores = BRATS_2020.score(a, b, (1, 2, 4))
    for metric in ("sensitivity", "specificity", "precision"):
        assert scores[metric] == pytest.approx(getattr(medpy, metric)(a, b))
    assert scores["volume_error_ml"] == pytest.approx((a.sum() - b.sum()) * 0.008)


def test_found_missed_and_false_lesions_are_counted():
    scores = BRATS_2023.score(
        make_mask(LARGE_BOX, (2, 60, 2), (60, 2, 2)),
        make_mask(LARGE_BOX, np.s_[40:50, 40:50, 40:50]),
        SPACING,
    )
    assert [scores[f"lesions_{kind}"] for kind in ("found", "missed", "false")] == [1, 1, 2]


def test_summary_statistics_match_scipy():
    values = np.random.default_rng(1).beta(8, 2, 40)
    summary = statistics.summarize_values(list(values))
    expected = bootstrap([values], np.mean, method="percentile", random_state=0).confidence_interval
    assert [summary["ci_low"], summary["ci_high"]] == pytest.approx(expected, abs=0.002)
    assert statistics.compute_bootstrap_interval(list(values[::-1])).items() <= summary.items()
    small = statistics.summarize_values([1, 2, 3, 4, 10])
    assert [small[key] for key in ("mean", "q1", "median", "q3", "n")] == [4, 2, 3, 4, 5]
    assert small["sd"] == pytest.approx(12.5**0.5)
    assert (
        statistics.summarize_values([0.5])["sd"]
        is statistics.summarize_values([0.5])["ci_low"]
        is None
    )


def test_wilcoxon_p_value_and_holm_correction():
    assert statistics.compute_wilcoxon_p_value([1, 2, 3, 4, 5, 6, 0]) == pytest.approx(2 / 2**6)
    assert statistics.compute_wilcoxon_p_value([0, 0]) == 1
    assert statistics.apply_holm_correction([0.04, 0.01, 0.03, 0.6]) == pytest.approx(
        [0.09, 0.04, 0.09, 0.6]
    )
