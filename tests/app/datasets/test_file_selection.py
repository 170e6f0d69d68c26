"""Grouping a directory's images into cases, and selecting a file for each role."""

import numpy as np
import pytest
from scipy.ndimage import binary_erosion

from zoo.datasets.discovery import find_cases, resolve_single_case
from zoo.datasets.mask_discovery import find_masks
from zoo.preprocessing.scan import read_scan

SEQUENCE_NAMES = "t1 t1ce t2 flair"


def find_selected_files(root):
    cases = find_cases(root)
    assert not any(case.error for case in cases)
    return {case.id: " ".join(p.name.split(".nii")[0] for p in case.get_files()) for case in cases}


def test_patients_in_one_directory_are_separate_cases(scan_factory, tmp_path):
    scan_factory.write_case(tmp_path, "ann_{}.nii", "t1 t1ce t2 flair seg")
    scan_factory.write_case(tmp_path, "bob_{}.nii", "t1 t1ce")
    scan_factory.save(tmp_path / "cy_t2.nii", "t2")
    scan_factory.save(tmp_path / "cy_flair.nii", "flair")
    cases = find_cases([tmp_path])
    assert [(case.id, len(case.get_files())) for case in cases] == [
        ("ann", 5),
        ("bob", 2),
        ("cy", 2),
    ]
    assert "3 cases" in scan_factory.get_error_message(resolve_single_case, tmp_path)


@pytest.mark.parametrize("duplicate", ["t2.nii", "t2a.nii.gz", "AX_T2.nii"])
def test_tied_sequence_candidates_are_rejected(scan_factory, tmp_path, duplicate):
    scan_factory.write_case(tmp_path)
    scan_factory.save(tmp_path / duplicate, "t2")
    message = scan_factory.get_error_message(read_scan, resolve_single_case(tmp_path))
    assert duplicate in message and "t2.nii.gz" in message


def test_two_masks_stop_scoring_but_not_segmenting(scan_factory, tmp_path):
    scan_factory.write_case(tmp_path, words="t1 t1ce t2 flair seg")
    scan_factory.save(tmp_path / "gt.nii", "seg")
    assert read_scan(resolve_single_case(tmp_path)).case.reference is None
    assert "2 candidates" in find_masks(tmp_path)[0].error


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["p1/flair", "p2/flair"], {"p1": "flair", "p2": "flair"}),
        (["{}_flair p1 p2"], {"p1": "p1_flair", "p2": "p2_flair"}),
        (["p1_t2", "p2_flair"], {"p1": "p1_t2", "p2": "p2_flair"}),
        (["{}_01 t2 flair", "{}_02 t2 flair"], {"01": "t2_01 flair_01", "02": "t2_02 flair_02"}),
        ([f"p1/{{}} {SEQUENCE_NAMES} t1ce-t1 flair_subtraction"], {"p1": SEQUENCE_NAMES}),
        ([f"p1/{{}} {SEQUENCE_NAMES}", "p1/{}_ants t1 t1ce t2 fl"], {"p1": SEQUENCE_NAMES}),
        ([f"p1/{{}} {SEQUENCE_NAMES}", f"p1/{{}}_mine {SEQUENCE_NAMES}"], {"p1": SEQUENCE_NAMES}),
        ([f"p1/{{}} {SEQUENCE_NAMES}", f"p1/reg_{{}} {SEQUENCE_NAMES}"], {"p1": SEQUENCE_NAMES}),
        (["p1/{} MR1_T1 AX_T2 MR1_FLAIR"], {"p1": "MR1_T1 AX_T2 MR1_FLAIR"}),
        (["p1/{}/image T2 FLAIR"], {"p1": "image image"}),
        (["{}/p1 t2 flair", "{}/p2 t2 flair"], {"p1": "p1 p1", "p2": "p2 p2"}),
        (["p1/{0}/{0} X.MR_T2.51 X.MR_Flair.52"], {"p1": "X.MR_T2.51 X.MR_Flair.52"}),
        (["p1/p1_{} flair segmentations"], {"p1": "p1_flair p1_segmentations"}),
        (["p1/p1_{} flair BraTS_tumor_seg enhancing_seg"], {"p1": "p1_flair p1_BraTS_tumor_seg"}),
        (["p1/{} pre_T1 post_T1 FLAIR"], {"p1": "pre_T1 post_T1 FLAIR"}),
        (["p1/{} T2_301 FLAIR_2002"], {"p1": "T2_301 FLAIR_2002"}),
        (["p1/{} t2_roi flair_roi"], {"p1": "t2_roi flair_roi"}),
        (["ET_01_{} flair seg"], {"ET_01": "ET_01_flair ET_01_seg"}),
        (["Bravo_1_reg_{} t2 flair"], {"Bravo_1_reg": "Bravo_1_reg_t2 Bravo_1_reg_flair"}),
        (["T1_study/flair", "T2_study/t2"], {"T1_study": "flair", "T2_study": "t2"}),
        (["p1/{} flair p2_seg"], {"p1": "flair"}),
        (
            ["p1/{} flair tumorseg_FeTS tumorseg_manual_correction rtumorseg_manual_correction"],
            {"p1": "flair tumorseg_manual_correction"},
        ),
    ],
)
def test_files_are_grouped_and_selected_by_name(make_empty_images, lines, expected):
    assert find_selected_files(make_empty_images(*lines)) == expected


def test_unspecified_mask_is_reference_unless_brain_sized(scan_factory, tmp_path):
    scan_factory.write_case(tmp_path)
    mask = scan_factory.save(tmp_path / "MASK.nii.gz", scan_factory.regions["wt"].astype(np.uint8))
    assert resolve_single_case(tmp_path).reference == find_masks(tmp_path)[0].path == mask
    scan_factory.save(mask, (scan_factory.data["t1"] > 0).astype(np.uint8))
    assert resolve_single_case(tmp_path).reference is None


@pytest.mark.parametrize("defect", [None, "tight", "two", "grid", "empty", "truncated"])
def test_invalid_discovered_brain_mask_is_skipped(scan_factory, tmp_path, defect):
    scan_factory.write_case(tmp_path, "p1_{}.nii")
    brain = (scan_factory.data["t1"] > 0).astype(np.uint8) * (defect != "empty")
    brain = binary_erosion(brain) if defect == "tight" else brain
    image = scan_factory.make_image(brain.astype(np.uint8), np.eye(4) if defect == "grid" else None)
    mask = scan_factory.save(tmp_path / "p1_brainmask.nii", image)
    if defect == "two":
        scan_factory.save(tmp_path / "p1_brain_mask.nii", image)
    if defect == "truncated":
        mask.write_bytes(mask.read_bytes()[:999])
    case = resolve_single_case(tmp_path)
    assert case.brain_mask == (mask if defect in (None, "tight") else None)
    scan_factory.assert_matches_expected(read_scan(case))


def test_real_raw_studies_are_discovered(originals_directory):
    (case,) = find_cases(originals_directory / "raw_study")
    suffixes = [path.name.rpartition("_")[2][:-7] for path in case.sequences.values()]
    assert (case.id, suffixes) == ("TCGA-FG-6692", ["t1", "t1c", "t2", "fla"])
    visits = [(case.patient, case.visit) for case in find_cases(originals_directory / "two_visits")]
    assert visits == [("sub-12", "ses-1"), ("sub-12", "ses-2")]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("T1_pre_cropped T1_post_cropped FLAIR_cropped", ["t1", "t1ce", "flair"]),
        ("T1_post_biopsy FLAIR_post_biopsy", ["t1", "flair"]),
        ("T1_post_resection FLAIR", ["t1", "flair"]),
    ],
)
def test_post_means_contrast_only_if_it_qualifies_no_other_word(make_empty_images, names, expected):
    (case,) = find_cases(make_empty_images(f"p1/{{}} {names}"))
    assert (list(case.sequences), case.error) == (expected, None)
