"""A case's id, patient and visit."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from zoo.datasets.case_ids import assign_patient_and_visit, disambiguate_case_ids
from zoo.datasets.discovery import find_cases, resolve_single_case
from zoo.datasets.mask_discovery import find_masks
from zoo.training.splits import check_patient_overlap
from zoo_core.cases import Case


def find_identifiers(*inputs):
    return [(case.id, case.patient_id, case.visit) for case in find_cases(inputs)]


def test_colliding_ids_get_directory_prefixes(scan_factory, tmp_path):
    for directory in ("a/p1", "b/P1", "b/p2"):
        scan_factory.write_case(tmp_path / directory)
    assert [case.id for case in find_cases(tmp_path)] == ["a_p1", "b_P1", "p2"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("P1/{}", ("P1", "P1", None)),
        ("P1/anat/{}", ("P1", "P1", None)),
        ("P1/baseline/{}", ("P1_baseline", "P1", "baseline")),
        ("P1/baseline/P1_{}", ("P1_baseline", "P1", "baseline")),
        ("P1/2021-03-04/nifti/{}", ("P1_2021-03-04", "P1", "2021-03-04")),
        ("P1/week-4/tool-segmentation/atlas/skull_strip/{}", ("P1_week-4", "P1", "week-4")),
        ("followup/P1/{}", ("P1", "P1", "followup")),
        ("all/100001_time2_{}", ("100001_time2", "100001", "time2")),
        ("P1/P1_{}_2020", ("P1", "P1", "2020")),
        ("x/sub-01_ses-2_{}", ("sub-01_ses-2", "sub-01", "ses-2")),
        ("x/BraTS-GLI-00005-101-{}", ("BraTS-GLI-00005-101", "BraTS-GLI-00005", "101")),
        ("x/UPENN-GBM-00003_21_{}", ("UPENN-GBM-00003_21", "UPENN-GBM-00003", "21")),
        ("x/TCGA-02-0006_1996.08.23_{}", ("TCGA-02-0006", "TCGA-02-0006", "1996.08.23")),
    ],
)
def test_identifiers_do_not_depend_on_search_root(make_empty_images, pattern, expected):
    root = make_empty_images(f"{pattern} t1 flair seg")
    assert find_identifiers(root) == find_identifiers((root / pattern).parent) == [expected]
    assert [mask.id for mask in find_masks(root)] == [expected[0]]


def test_explicit_paths_take_identifiers_from_directory(make_empty_images):
    case = resolve_single_case(
        flair=make_empty_images("P2/baseline/flair") / "P2/baseline/flair.nii.gz"
    )
    assert (case.id, case.patient, case.visit) == ("P2_baseline", "P2", "baseline")


def test_reference_id_matches_case_id_when_colliding_case_has_no_mask(make_empty_images):
    root = make_empty_images("north/scans/p1/{} flair seg", "south/scans/p1/flair")
    assert [case.id for case in find_cases(root)] == ["north_p1", "south_p1"]
    assert [mask.id for mask in find_masks(root)] == ["north_p1"]


def test_duplicate_prediction_id_is_an_error(make_empty_images):
    (mask,) = find_masks(make_empty_images("fold0/p1", "fold1/p1"))
    assert "2 cases have this id" in mask.error and "apart" not in mask.error


@pytest.mark.parametrize("pattern", ["P01_{}_@", "P01_@_{}", "{}_@", "TCGA-02-0006_@.01.01_{}"])
def test_files_of_two_years_are_two_visits(make_empty_images, pattern):
    early, late = (f"P01/{pattern.replace('@', year)}" for year in ("2020", "2021"))
    cases = find_cases(make_empty_images(f"{early} t1 t1ce t2", f"{late} flair"))
    assert [list(case.sequences) for case in cases] == [["t1", "t1ce", "t2"], ["flair"]]
    assert not any(case.error for case in cases)


@given(st.sets(st.lists(st.sampled_from(["a", "b", "p1", "anat", "ses-1"]), max_size=3).map(tuple)))
def test_disambiguated_ids_are_unique_and_account_for_every_case(tmp_path_factory, trees):
    directories = [tmp_path_factory.getbasetemp().joinpath(*parts, "p1") for parts in trees]
    cases = disambiguate_case_ids(
        assign_patient_and_visit(Case("p1", {"flair": directory / "f.nii"}), directory)
        for directory in directories
    )
    assert len({case.id.casefold() for case in cases}) == len(cases)
    counts = [int(case.error.split()[0]) if case.error else 1 for case in cases]
    assert sum(counts) == len(directories)


def test_training_and_validation_never_share_a_patient(scan_factory, make_empty_images):
    names = "sub-01_ses-1 sub-01_ses-2 sub-02_ses-1 P7 P7_followup"
    cases = {case.id: case for case in find_cases(make_empty_images(f"{{}}_FLAIR {names}"))}

    def check_split(training, validation):
        check_patient_overlap([(cases[training], "one mask")], [(cases[validation], "another")], ())

    check_split("sub-01_ses-1", "sub-02_ses-1")
    for pair in (("sub-01_ses-1", "sub-01_ses-2"), ("P7", "P7_followup"), ("P7_followup", "P7")):
        assert f"in the training set as {pair[0]}." in scan_factory.get_error_message(
            check_split, *pair
        )
