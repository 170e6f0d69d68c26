"""Classification of images by their file names."""

import pytest

from zoo.datasets.bids import classify_bids_name
from zoo.datasets.discovery import find_cases
from zoo.datasets.file_roles import classify_name


@pytest.mark.parametrize(
    ("role", "names"),
    [
        ("t1", "T1_pre_gd T1AX t1_post_biopsy T1_C-"),
        ("t1ce", "T1AXgado t1ce_to_t1"),
        ("flair", "flair_to_t1 flair_roi"),
        ("mask", "segmentations tumorseg_FeTS Segmentation.seg tumorMask tumour_on_flair t1_seg"),
        ("mask", "flair_to_t1_seg"),
        ("unspecified_mask", "mask roi flair_mask"),
        ("brain_mask", "brainmask t1_bet_mask brain_on_t1"),
        ("other", "t1ce-t1 flair_subtraction T2-weighted_trace T2_star T2_e2_ph"),
        ("other", "Deface_mask wm_seg enhancing_seg nCET_mask dwi_mask"),
        (None, "patient1 visit2 output1 test1 AXIAL_FSE AX_PDT2 T1_PREPOST_GD T1_T2_ratio"),
    ],
)
def test_classify_name(role, names):
    roles = {name: classify_name(name).role for name in names.split()}
    assert roles == dict.fromkeys(roles, role)


@pytest.mark.parametrize(
    ("role", "names"),
    [
        ("t1", "T1w ce-pre_T1w ce-nogad_T1w ce-none_T1w part-mag_T1w acq-t2_T1w desc-seg_T1w"),
        ("t1ce", "ce-gad_T1w ce-Dotarem_run-1_T1w acq-gad_T1w"),
        ("t2", "space-T1w_T2w acq-flair_T2w"),
        ("flair", "space-T1w_FLAIR acq-T2w_FLAIR"),
        ("mask", "desc-tumor_dseg space-T1w_label-lesion_mask"),
        ("brain_mask", "desc-brain_mask"),
        ("other", "mod-T1w_defacemask part-phase_T1w label-WM_mask desc-aseg_dseg T2starw"),
    ],
)
def test_bids_names_are_entities_and_a_suffix(role, names):
    found = {name: classify_bids_name(f"_{name}").role for name in names.split()}
    assert found == dict.fromkeys(names.split(), role)


def test_bids_selects_tumour_mask_over_white_matter_mask(make_empty_images):
    names = "T1w ce-gad_T1w space-T1w_T2w space-T1w_FLAIR part-phase_T1w mod-T1w_defacemask"
    (case,) = find_cases(
        make_empty_images(f"sub-01/anat/sub-01_{{}} {names} label-WM_mask desc-tumor_dseg")
    )
    selected = [path.name[7:-7] for path in case.get_files()]
    assert selected == [*names.split()[:4], "desc-tumor_dseg"] and not case.error
