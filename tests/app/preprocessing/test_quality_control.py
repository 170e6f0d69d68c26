"""Quality control of sequence names, skull stripping and alignment."""

from itertools import combinations

import numpy as np
import pytest
from scipy import ndimage

from zoo.datasets.discovery import find_cases, resolve_single_case
from zoo.preprocessing.quality_control import validator
from zoo.preprocessing.resampling import ResampledStudy
from zoo.preprocessing.scan import read_scan
from zoo_core.errors import CaseError
from zoo_core.names import SEQUENCES
from zoo_core.testing.phantom import SMALL_SHAPE, make_phantom_images

pytestmark = pytest.mark.usefixtures("no_preparers")

PAIRS = list(combinations(SEQUENCES, 2))
TRIPLES = [frozenset(names) for names in combinations(SEQUENCES, 3)]


def swap_keys(mapping, first, second):
    return {**mapping, first: mapping[second], second: mapping[first]}


@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_swap_error_gives_the_correct_names_and_can_be_overridden(
    scan_factory, tmp_path, first, second
):
    files = scan_factory.write_case(tmp_path, "{}.nii", "a b c d")
    message = scan_factory.get_error_message(
        scan_factory.read_scan, swap_keys(files, first, second)
    )
    assert f"{files[first]}, given as {second}, looks like {first}" in message
    assert "--no-check-content" in message
    scan_factory.read_scan(swap_keys(files, first, second), check_content=False)


@pytest.mark.parametrize("seed", range(5))
def test_correct_phantoms_pass_with_four_sequences_or_any_three(scan_factory, seed):
    images = make_phantom_images(seed=seed, shape=SMALL_SHAPE)
    for names in (frozenset(SEQUENCES), *TRIPLES):
        scan = scan_factory.read_scan({name: images[name] for name in names}, accepts=[names])
        absent = [f"There is no {name}, so expect a worse mask." for name in set(SEQUENCES) - names]
        assert scan.warnings == absent


def test_swap_among_three_sequences_is_rejected(scan_factory):
    images = swap_keys(scan_factory.make_images(), "t1", "t2")
    del images["t1ce"]
    assert "mixed up" in scan_factory.get_error_message(
        scan_factory.read_scan, images, accepts=TRIPLES
    )


@pytest.mark.parametrize("bone_intensity", [0, 40])
@pytest.mark.parametrize("unstripped", [SEQUENCES, ("t1ce",)])
def test_skull_needs_a_brain_mask_without_the_plugin(scan_factory, bone_intensity, unstripped):
    brain = np.pad(scan_factory.data["t1"] > 0, 6)
    distance = ndimage.distance_transform_edt(~brain)
    head = np.select([brain, distance <= 2, distance <= 4.5], [0, bone_intensity, 1200], 0).astype(
        np.int16
    )
    images = {
        name: scan_factory.make_image(np.pad(data, 6) + head * (name in unstripped))
        for name, data in scan_factory.data.items()
    }
    assert "SynthStrip" in scan_factory.get_error_message(scan_factory.read_scan, images)
    images["brain_mask"] = scan_factory.make_image(brain.astype(np.uint8))
    scan_factory.assert_matches_expected(scan_factory.read_scan(images))


def test_background_noise_around_a_stripped_brain_is_masked(scan_factory):
    noisy = scan_factory.data["t1"] + np.random.default_rng(0).rayleigh(
        5, scan_factory.labels.shape
    )
    image = scan_factory.make_image(noisy, scan_factory.affine @ np.diag([4.1] * 3 + [1]))
    scan = scan_factory.read_scan({"t1": image}, accepts=[frozenset(["t1"])], check_content=False)
    actual, brain = np.asarray(scan.computed_brain_mask.dataobj) > 0, scan_factory.data["t1"] > 0
    assert actual[brain].mean() > 0.99 and actual.sum() < 1.15 * brain.sum()


def test_empty_or_misplaced_brain_mask_is_rejected(scan_factory):
    empty, other_grid = (
        scan_factory.make_image(scan_factory.labels * 0),
        scan_factory.make_image(scan_factory.labels, np.eye(4)),
    )
    for mask, cause in [(empty, "is empty"), (other_grid, "another grid")]:
        assert cause in scan_factory.get_error_message(
            read_scan, resolve_single_case(**scan_factory.make_images(), brain_mask=mask)
        )


@pytest.mark.parametrize(
    ("transform", "shared_mask", "cause"),
    [
        (lambda d: np.roll(d, 6, axis=1), False, "outlines overlap"),
        (lambda d: np.roll(d, 7, axis=1), True, "shifted by about 7 mm"),
        (lambda d: d[::-1], True, "mirror image"),
        (lambda d: np.random.default_rng(0).permuted(d), True, "does not match"),
        (lambda d: d * (np.arange(d.shape[2]) < 10), False, "covers only"),
    ],
)
def test_misalignment_error_names_the_cause(scan_factory, transform, shared_mask, cause):
    moved = transform(scan_factory.data["t2"])
    if shared_mask:
        moved = np.where(moved > 0, moved, 600) * (scan_factory.data["t2"] > 0)
    assert cause in scan_factory.get_error_message(
        scan_factory.read_scan, scan_factory.make_images() | {"t2": scan_factory.make_image(moved)}
    )


def test_1_mm_shift_and_partial_field_of_view_pass(scan_factory):
    for data in (
        np.roll(scan_factory.data["t2"], 1, axis=0),
        scan_factory.data["t2"] * (np.arange(30) > 7),
    ):
        images = scan_factory.make_images() | {"t2": scan_factory.make_image(data)}
        assert not scan_factory.read_scan(images).warnings


def test_real_validation_cases_pass_and_their_swaps_do_not(dataset_directory):
    rejected = []
    for case in find_cases([dataset_directory / "val"]):
        scan = read_scan(case)
        for first, second in PAIRS:
            volumes, foreground = (
                swap_keys(arrays, first, second) for arrays in (scan.volumes, scan.foreground)
            )
            try:
                study = ResampledStudy(volumes, foreground, scan.geometry)
                validator.ScanValidator(study, case).validate()
            except CaseError as error:
                rejected.append("mixed up" in str(error))
            else:
                rejected.append(False)
    assert np.mean(rejected) >= 0.98
