"""Public datasets are read as they are released, with nothing renamed."""

import json

import numpy as np
import pytest

from zoo.datasets.discovery import find_cases
from zoo.datasets.mask_discovery import find_masks
from zoo.preprocessing.reference_masks import read_reference
from zoo.preprocessing.scan import read_scan

BRATS2021_SUFFIXES, BRATS2023_SUFFIXES = "t1 t1ce t2 flair seg", "t1n t1c t2w t2f seg"
MSD_LABELS = {"0": "background", "1": "edema", "2": "non-enhancing tumor", "3": "enhancing tumour"}
MSD_ORDER = ("flair", "t1", "t1ce", "t2")

LAYOUTS = [
    ("Brats17_2013_2_1", "LGG/@/@_{}.nii.gz", BRATS2021_SUFFIXES, "brats2021"),
    ("Brats18_TCIA01_231_1", "HGG/@/@_{}.nii.gz", BRATS2021_SUFFIXES, "brats2021"),
    ("BraTS19_CBICA_AAB_1", "@/@_{}.nii.gz", "t1 t1ce t2 flair", "brats2021"),
    ("BraTS20_Training_001", "@/@_{}.nii", BRATS2021_SUFFIXES, "brats2021"),
    ("BraTS2021_00000", "@/@_{}.nii.gz", BRATS2021_SUFFIXES, "brats2021"),
    ("BraTS2021_00000", "@/@_{0}/00000057_brain_{0}.nii", BRATS2021_SUFFIXES, "brats2021"),
    *(
        (f"BraTS-{cohort}-00006-000", "@/@-{}.nii.gz", BRATS2023_SUFFIXES, "brats2023")
        for cohort in ("GLI", "SSA", "MEN", "MET", "PED")
    ),
    ("BraTS-GLI-00006-000", "@/@-{}.nii/00000116.nii", BRATS2023_SUFFIXES, "brats2023"),
    ("BraTS-GLI-00005-100", "@/@-{}.nii.gz", BRATS2023_SUFFIXES, "brats2024"),
    ("sub-01", "@/anat/@_{}.nii.gz", "T1w ce-gad_T1w T2w FLAIR", None),
    (
        "sub-T2_ses-post",
        "sub-T2/ses-post/anat/@_{}.nii.gz",
        "run-1_T1w ce-Dotarem_run-1_T1w T2w FLAIR",
        None,
    ),
    (
        "UCSF-PDGM-0433_FU007d",
        "@_nifti/@_{}.nii.gz",
        "T1 T1c T2 FLAIR tumor_segmentation",
        "brats2021",
    ),
    ("TCGA-02-0006", "@/@_1996.08.23_{}.nii.gz", "t1 t1Gd t2 flair GlistrBoost", "brats2021"),
    (
        "FeTS2022_00001",
        "@/@_{}.nii.gz",
        "brain_t1 brain_t1ce brain_t2 brain_flair final_seg",
        "brats2021",
    ),
    ("AAAC0", "@/@_{}.nii.gz", "brain_t1 brain_t1ce brain_t2 brain_flair final_seg", None),
    ("p1", "@/{}_to_SRI_brain.nii.gz", "T1 T1CE T2 FL", None),
    ("p1", "@/{}.nii.gz", "T1 CT1 T2 FLAIR gt", None),
    (
        "p1",
        "@/{}.nii.gz",
        "8-AX_T1_pre_gd-14019a 12-AX_T1_post_gd_Eq_1 5-AX_T2_e2 6-AX_T2_FLAIR_i00001",
        None,
    ),
    ("p1", "@/{}.nii.gz", "AX_T1_FLAIR AX_T1_FLAIR+C COR_T2 SAG_3D_FLAIRa", None),
    ("p1", "@/registered_{}.nii.gz", BRATS2021_SUFFIXES, None),
    ("p1", "scans/@_{}.nii.gz", BRATS2021_SUFFIXES, None),
    ("BraTS2021_00000", "@/00000057_brain_{}.nii", BRATS2021_SUFFIXES, "brats2021"),
    ("p1_T1", "@/@_{}.nii.gz", BRATS2021_SUFFIXES, None),
]


@pytest.mark.parametrize(("case_id", "pattern", "words", "convention"), LAYOUTS)
def test_public_layout_yields_expected_case(
    scan_factory, tmp_path, case_id, pattern, words, convention
):
    files = scan_factory.write_case(
        tmp_path, pattern.replace("@", case_id), words, convention or "brats2021"
    )
    (case,) = find_cases([tmp_path])
    assert (case.id, case.convention, case.reference) == (case_id, convention, files.get("seg"))
    scan = read_scan(case)
    scan_factory.assert_matches_expected(scan)
    if case.reference:
        (mask,) = find_masks(tmp_path)
        assert (mask.id, mask.convention, mask.path) == (case_id, convention, case.reference)
    if case.reference and convention:
        for region, mask in read_reference(case, scan).items():
            np.testing.assert_array_equal(
                scan.geometry.to_input_grid(mask), scan_factory.regions[region]
            )


def test_brats_2020_case_355_uses_misnamed_mask(scan_factory, tmp_path):
    directory = tmp_path / "BraTS20_Training_355"
    scan_factory.write_case(directory, "BraTS20_Training_355_{}.nii")
    mask = scan_factory.save(directory / "W39_1998.09.19_Segm.nii", "seg")
    (case,) = find_cases([tmp_path])
    assert case.reference == mask
    assert mask.name in case.warnings[0]


def test_mask_of_other_patient_is_not_reference(scan_factory, tmp_path):
    scan_factory.write_case(tmp_path / "BraTS2021_00001", "BraTS2021_00001_{}.nii")
    scan_factory.save(tmp_path / "BraTS2021_00001/BraTS2021_00002_seg.nii", "seg")
    assert [case.reference for case in find_cases([tmp_path])] == [None]


def test_brats_2024_is_identified_by_shape_and_warns(scan_factory, tmp_path):
    scan_factory.save(
        tmp_path / "BraTS-GLI-00005-000-t1c.nii.gz", np.zeros((182, 218, 182), np.uint8)
    )
    (case,) = find_cases([tmp_path])
    assert case.convention == "brats2024"
    assert "post-treatment" in case.warnings[0]


def test_decathlon_layout_reads_order_and_labels(scan_factory, tmp_path):
    modality = {"0": "FLAIR", "1": "T1w", "2": "t1gd", "3": "T2w"}
    (tmp_path / "dataset.json").write_text(json.dumps({"modality": modality, "labels": MSD_LABELS}))
    stack = np.stack([scan_factory.data[name] for name in MSD_ORDER], axis=-1)
    scan_factory.save(tmp_path / "imagesTr/BRATS_001.nii.gz", stack)
    scan_factory.save(tmp_path / "imagesTs/BRATS_485.nii.gz", stack)
    mask = scan_factory.save(tmp_path / "labelsTr/BRATS_001.nii.gz", "seg", "msd")
    (tmp_path / "imagesTr/._BRATS_001.nii.gz").write_bytes(b"\0\5\26\7")
    train, test = find_cases([tmp_path])
    assert (train.reference, train.convention, test.reference) == (mask, "msd", None)
    scan_factory.assert_matches_expected(read_scan(train))
    assert find_cases([tmp_path / "imagesTr"]) == [train]
    assert find_cases([tmp_path / "imagesTr/BRATS_001.nii.gz"]) == [train]
    for directory in (tmp_path, mask.parent):
        assert [(c.id, c.convention) for c in find_masks(directory)] == [("BRATS_001", "msd")]


@pytest.mark.parametrize("key", ["channel_names", "modality"])
@pytest.mark.parametrize("order", [("t1", "t1ce", "t2", "flair"), MSD_ORDER])
def test_nnunet_takes_order_and_labels_from_its_json_not_the_id(scan_factory, tmp_path, key, order):
    labels = {"background": 0, "whole tumor": [1, 2, 3], "tumor core": [2, 3], "enhancing": [3]}
    names = dict(reversed(list(enumerate(order))))
    (tmp_path / "dataset.json").write_text(json.dumps({key: names, "labels": labels}))
    for index, name in enumerate(order):
        scan_factory.save(tmp_path / f"imagesTr/BraTS-GLI-00001-000_{index:04}.nii.gz", name)
    scan_factory.save(tmp_path / "labelsTr/BraTS-GLI-00001-000.nii.gz", "seg", "msd")
    (case,) = find_cases([tmp_path])
    assert (case.id, case.convention) == ("BraTS-GLI-00001-000", "msd")
    scan_factory.assert_matches_expected(read_scan(case))


@pytest.mark.parametrize("directory", ["imagesTr", "scans"])
@pytest.mark.parametrize("stacked", [False, True])
def test_unknown_channel_order_requires_option(scan_factory, tmp_path, directory, stacked):
    if stacked:
        scan_factory.save(
            tmp_path / directory / "a.nii",
            np.stack([scan_factory.data[n] for n in MSD_ORDER], axis=-1),
        )
    else:
        scan_factory.write_case(tmp_path / directory, "a_000{}.nii", "1 2 3 0")
    assert "--order" in scan_factory.get_error_message(read_scan, *find_cases([tmp_path]))
    scan_factory.assert_matches_expected(
        read_scan(*find_cases([tmp_path], order="FLAIR,T1,T1c,T2"))
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not a valid dataset.json"),
        ('{"channel_names": {"0": "T1", "1": "T1", "2": "T2", "3": "FLAIR"}}', "once"),
        ('{"channel_names": {"0": "T1", "0": "T1c", "2": "T2", "3": "FLAIR"}}', "twice"),
        ('{"channel_names": {"0": "T1", "1": "T1c", "2": "T2"}}', "only 3 channels"),
    ],
)
def test_invalid_dataset_json_error_names_cause(scan_factory, tmp_path, text, cause):
    (tmp_path / "dataset.json").write_text(text)
    scan_factory.write_case(tmp_path / "imagesTr", "a_000{}.nii", "0 1 2 3")
    assert cause in scan_factory.get_error_message(read_scan, *find_cases([tmp_path]))


def test_bids_yields_case_per_session_and_skips_derivatives(scan_factory, tmp_path):
    words = "T1w ce-gd_T1w T2w FLAIR"
    for visit in ("pre", "post"):
        scan_factory.write_case(
            tmp_path / f"sub-1/ses-{visit}/anat", f"sub-1_ses-{visit}_{{}}.nii", words
        )
    scan_factory.save(tmp_path / "sub-1/ses-pre/func/sub-1_ses-pre_bold.nii", "t2")
    derived = tmp_path / "derivatives/strip"
    scan_factory.write_case(
        derived / "sub-1/ses-pre/anat", "sub-1_ses-pre_desc-brain_{}.nii", words
    )
    cases = find_cases([tmp_path])
    assert [(c.id, c.error) for c in cases] == [("sub-1_ses-post", None), ("sub-1_ses-pre", None)]
    assert not any(derived in path.parents for case in cases for path in case.get_files())
    scan_factory.assert_matches_expected(read_scan(*find_cases([derived])))


def test_upenn_prefers_corrected_external_mask(scan_factory, tmp_path):
    ids = ["UPENN-GBM-00003_11", "UPENN-GBM-00003_21"]
    for id_ in ids:
        words = "T1 T1GD T2 FLAIR"
        scan_factory.write_case(tmp_path / "images_structural" / id_, id_ + "_{}.nii.gz", words)
        scan_factory.write_case(
            tmp_path / "images_structural_unstripped" / id_, id_ + "_{}_unstripped.nii", words
        )
        automated = scan_factory.save(
            tmp_path / f"automated_segm/{id_}_automated_approx_segm.nii.gz", "seg"
        )
    corrected = scan_factory.save(tmp_path / f"images_segm/{ids[0]}_segm.nii.gz", "seg")
    for cases in (find_cases([tmp_path]), [mask.case for mask in find_masks(tmp_path)]):
        found = [(case.id, case.reference, case.error) for case in cases]
        assert found == [(ids[0], corrected, None), (ids[1], automated, None)]
    assert "post-treatment" in cases[1].warnings[0]


def test_ucsf_selects_one_variant_and_warns(scan_factory, tmp_path):
    directory, pattern = tmp_path / "UCSF-PDGM-0004_nifti", "UCSF-PDGM-0004_{}.nii.gz"
    files = scan_factory.write_case(directory, pattern, "T1 T1c T2 FLAIR tumor_segmentation")
    scan_factory.write_case(
        directory, pattern, "T1_bias T1c_bias T2_bias FLAIR_bias brain_segmentation"
    )
    scan_factory.write_case(
        directory, pattern, "DWI DTI_eddy_FA SWI_bias ASL brain_parenchyma_segmentation"
    )
    (case,) = find_cases([tmp_path])
    assert (case.id, {**case.sequences, "seg": case.reference}) == ("UCSF-PDGM-0004", files)
    assert "rather than UCSF-PDGM-0004_FLAIR_bias" in case.warnings[0]
    files["t2"].unlink()
    (case,) = find_cases([tmp_path])
    assert all("_bias" in path.name for path in case.sequences.values())


def test_tcga_prefers_the_corrected_mask(scan_factory, tmp_path):
    pattern = "TCGA-02-0006_1996.08.23_{}.nii.gz"
    scan_factory.write_case(tmp_path, pattern, "t1 t1Gd t2 flair GlistrBoost")
    corrected = scan_factory.save(tmp_path / pattern.format("GlistrBoost_ManuallyCorrected"), "seg")
    assert find_cases([tmp_path])[0].reference == corrected


def test_real_datasets_get_correct_conventions(originals_directory):
    cases = find_cases(
        originals_directory / name for name in ("brats2021", "brats2023", "nnunet_raw")
    )
    assert [case.convention for case in cases] == ["brats2021", "brats2023", "msd"]
    for case in cases:
        scan = read_scan(case)
        regions = read_reference(case, scan)
        assert not scan.warnings
        # Enhancing tumour is brighter in T1c than the rest of the core, unless labels are mixed up.
        t1ce = scan.volumes["t1ce"]
        assert t1ce[regions["et"]].mean() > t1ce[regions["tc"] & ~regions["et"]].mean()
