"""Reporting of skipped images and failed cases."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zoo.datasets.discovery import find_cases, index_dataset
from zoo.datasets.mask_discovery import find_masks
from zoo_core.names import IGNORE_MARKER_FILENAME

DICOM = bytes(128) + b"DICM" + bytes(600)


def find_ids_and_errors(*inputs):
    return [(case.id, case.error) for case in find_cases(inputs)]


def test_every_patient_without_scans_is_reported(scan_factory, tmp_path):
    scan_factory.write_case(tmp_path / "p1")
    scan_factory.write_case(tmp_path / "p2", "series{}.nii", "1 2 3 4")
    for directory in ("p1/dicom", "p3"):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "IM1").write_bytes(DICOM)
    (tmp_path / "BraTS2021_00004").mkdir()
    (tmp_path / "BraTS2021_00005.tar").touch()
    scan_factory.save(tmp_path / "p6/seg.nii", "seg")
    errors = dict(find_ids_and_errors(tmp_path))
    # The usable case gets a code, because its ID would be part of a DICOM export's path.
    (usable_id,) = (case_id for case_id, error in errors.items() if error is None)
    assert usable_id.startswith("anon-") and errors.pop(usable_id) is None
    damaged = [errors.pop(case_id) for case_id in list(errors) if case_id.startswith("damaged-")]
    assert sorted(damaged) == [
        f"The DICOM files in {tmp_path / name} are truncated or damaged. Export them again."
        for name in ("p1/dicom", "p3")
    ]
    assert set(errors) == {"p2", "BraTS2021_00004", "BraTS2021_00005", "p6"}
    assert "series1.nii" in errors["p2"]


@pytest.mark.parametrize(
    ("line", "failed"),
    [
        ("p2/scan", ["p2"]),
        ("p2/dwi", ["p2"]),
        ("p2/baseline/{} a b", ["p2_baseline"]),
        ("elsewhere/p1/{} a b", ["elsewhere_p1"]),
        ("sub-02/dwi/sub-02_dwi", ["sub-02"]),
        ("flat/{} q1_flair q2_flair q3_a", ["q3"]),
        ("p1/extras/{} a b", []),
        ("masks/{} p1 p9", []),
        ("template", []),
    ],
)
def test_directory_with_images_but_no_case_is_a_failure(make_empty_images, line, failed):
    found = find_ids_and_errors(make_empty_images("p1/flair", line))
    assert ("p1", None) in found and [key for key, error in found if error] == failed


def test_nested_output_directory_yields_no_case(make_empty_images):
    root = make_empty_images(
        "p1/flair", "out/{} p1_t2 probabilities/p1_t2_wt uncertainty/p1_t2 prepared/a/t1"
    )
    (root / "out/p1_t2.json").write_text(json.dumps({"label_convention": "brats2021"}))
    (root / "out/prepared" / IGNORE_MARKER_FILENAME).touch()
    assert find_ids_and_errors(root) == [("p1", None)]
    assert len(index_dataset(root).list_skipped_files()) == 4


DIRECTORY_NAMES = st.sampled_from(
    ["p1", "p2", "baseline", "T1", "flair", "labels", "pictures", "sub-1"]
)
NAMES = st.sampled_from(["t1", "flair", "p1_flair", "t1_n4", "seg", "gt", "mask", "dwi", "x", "y"])


@settings(max_examples=60)
@given(st.sets(st.tuples(st.lists(DIRECTORY_NAMES, max_size=2).map(tuple), NAMES), max_size=8))
def test_every_image_is_either_used_or_skipped(tmp_path_factory, files):
    root = tmp_path_factory.mktemp("cohort")
    paths = {root.joinpath(*parts, f"{name}.nii") for parts, name in {*files, (("p0",), "t2")}}
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    found = index_dataset(root)
    used = [str(path) for case in found.cases for path in case.get_files()]
    assert sorted([*used, *dict(found.list_skipped_files())]) == sorted(map(str, paths))


@pytest.mark.parametrize("has_ignore_markers", [False, True])
def test_deep_nesting_does_not_stop_discovery(make_empty_images, has_ignore_markers):
    directory = root = make_empty_images("p1/{} flair seg")
    for _ in range(1200):
        directory /= "d"
        directory.mkdir()
        if has_ignore_markers:
            (directory / IGNORE_MARKER_FILENAME).touch()
    index = index_dataset(root)
    assert index.list_skipped_files() == []
    for usable, *failures in (index.cases, sorted(find_masks(root), key=lambda m: m.id != "p1")):
        assert (usable.id, usable.error) == ("p1", None)
        assert len(failures) == (0 if has_ignore_markers else 1)
        assert all("limit of 100 levels" in failure.error for failure in failures)
