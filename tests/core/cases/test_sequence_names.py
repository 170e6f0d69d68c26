"""The vocabulary of sequence names."""

import csv

import pytest

from zoo_core.cases.sequence_names import is_sequence_name, parse_sequence_name


@pytest.mark.parametrize(
    ("expected", "names"),
    [
        ("t1", "SPGR; T1WI; T1_sans_gado; T1_sin_contraste; T1平扫; T1_nativ; t1tra_pre; T1AX"),
        ("t1", "T1_pre_gd; t1_non_contrast; t1_no_gd; AxT1-thin; AX T1 FLAIR; post_T1_pre"),
        ("t1", "t1_post_op; T1 POST BIOPSY; T1_post_RT; T1 C-; t1_tra vor KM"),
        ("t1ce", "cT1w; SPGR_post; CE-T1WI; T1_gado; T1_con_contraste; T1增强; T1AXgado"),
        ("t1ce", "POST_AX_T1; t1ce_to_t1; T1WI+C; 3DT1axC; T1_mit_KM; T1 post-contrast"),
        ("t1ce", "T1_post_Eq_1; T1_posta; t1_post_bias; T1 POST FS; t1_gd_native; T1_C-14019"),
        ("t2", "T2WI; T2WTSE; T2AXFS; t2_in_t1_space; sT2/TSE/T"),
        ("flair", "fla; brain_fl_ants; FLAIRAX; BRAINSTRYKERFLAIR; flair_to_t1; T2_FLAIR2MM25FOV"),
        ("flair", "t2_tirm_tra_dark-fluid"),
        (None, "patient1; visit2; AXIAL_FSE; AX_PDT2; T1_PREPOST_GD; T1_T2_ratio; t10; flairs"),
        (None, "t1ce-t1; flair_subtraction; T2-weighted_trace; T2_star; T2*; T2_e2_ph; t1_seg"),
        (None, "t1_vibe_dixon_tra_F; SAG T2 C-SPINE; T2 STIR; T2 DIR; T1 nCBF_reg"),
        (None, "FAT: Ax T1 LAVA Flex; t1_vibe_dixon_opp; OutPhase: T1; test1; ST2"),
        ("t1", "VsT1W; T1 DIXON IN PHASE"),
        ("t1ce", "T1 DIXON POST WATER; UNC_01_t1ce"),
    ],
)
def test_parse_sequence(expected, names):
    sequences = {name: parse_sequence_name(name).sequence for name in names.split("; ")}
    assert sequences == dict.fromkeys(sequences, expected)


@pytest.mark.parametrize(
    ("expected", "descriptions"),
    [
        (False, "t1_tra vor KM; SEM CONTRASTE; T1 senza mdc; T1 S/C; AX T1 PRE"),
        (False, "T1 C-; T1 C- AX; T1 -C; T1 Gd-; T1C-"),
        (True, "+C PRESURGICAL; +C PRE-BIOPSY T1; T1 +C preop; T1 POST GD POST BIOPSY; T1+C- AX"),
        (None, "POST BIOPSY; T1 POST RESECTION; T1 POSTERIOR FOSSA; T1 PRE BIOPSY; T1 post-op"),
        (None, "T1 PRE/POST; BRAIN W/WO CONTRAST T1; T1 with and without contrast"),
    ],
)
def test_parse_contrast(expected, descriptions):
    contrasts = {text: parse_sequence_name(text).contrast for text in descriptions.split("; ")}
    assert contrasts == dict.fromkeys(contrasts, expected)


def test_is_sequence_name_requires_every_word_to_be_known():
    known = ["T1_gad", "FLAIR_3D", "T1 post-contrast", "T2-weighted", "T1AXgado", "t1ce", "T1+C"]
    unknown = ["t1_date", "flair_mask", "scans/t1.nii", "T1_dwi", "post", ""]
    assert list(filter(is_sequence_name, known + unknown)) == known


def test_real_series_descriptions_never_get_another_weighting(originals_directory):
    with (originals_directory.parent / "series_names.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    pairs = [(parse_sequence_name(row["description"]).sequence, row["used_as"]) for row in rows]
    # A description often omits the contrast, and the source study used one T2 as a T1ce.
    mismatches = [(parsed, used) for parsed, used in pairs if parsed and parsed[:2] != used[:2]]
    assert mismatches == [("t2", "t1ce")]
    assert sum(parsed == used for parsed, used in pairs) >= 156
