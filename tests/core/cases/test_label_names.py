"""The vocabulary of label names and codes."""

import pytest

from zoo_core.cases.label_names import Structure, find_structure, infer_regions
from zoo_core.errors import CaseError

OEDEMA_CODE, NEOPLASM_CODE, CEREBRUM_CODE = "79654002", "108369006", "83678007"


@pytest.mark.parametrize(
    ("expected", "names"),
    [
        (Structure.NON_ENHANCING, "nCET; Non-contrast-enhancing tumor; Not enhancing; NET"),
        (Structure.ENHANCING, "CET; Enhancing tumour (ET); EnhancingTumor; enhancing_lesion_2"),
        (Structure.CORE, "Tumor core (necrosis + enhancing); Tumor without edema; TC mask"),
        (Structure.NECROSIS, "Necrotic or non-enhancing core; NCR/NET; Necrotic tumor core (NCR)"),
        (Structure.OEDEMA, "Oedema; peritumoral edematous/invaded tissue; SNFH"),
        (Structure.WHOLE, "Whole tumour; tumor + edema; FLAIR abnormality"),
        (Structure.UNSPECIFIED, "Segment_1; tumour; label 3; "),
        (Structure.BACKGROUND, "cerebrum; brain mask; Background"),
        (None, "Enhancing rim around cavity; Edema without tumor; no longer enhancing; liver"),
        (None, "Tumor core (without necrosis); whole tumor - edema; enhancing + core; 肿瘤"),
    ],
)
def test_find_structure_matches_whole_names_only(expected, names):
    structures = {name: find_structure(name) for name in names.split("; ")}
    assert structures == dict.fromkeys(structures, expected)


@pytest.mark.parametrize(
    ("name", "code", "expected"),
    [
        ("reader 2, final", OEDEMA_CODE, Structure.OEDEMA),
        ("Segment_1", OEDEMA_CODE, Structure.OEDEMA),
        ("Enhancing tumour", OEDEMA_CODE, None),
        ("Enhancing tumour", NEOPLASM_CODE, Structure.ENHANCING),
        ("Enhancing rim around cavity", NEOPLASM_CODE, None),
        ("tumor", NEOPLASM_CODE, Structure.UNSPECIFIED),
        ("tumor", CEREBRUM_CODE, None),
        ("cerebrum", CEREBRUM_CODE, Structure.BACKGROUND),
    ],
)
def test_specific_code_decides_unless_name_contradicts_it(name, code, expected):
    assert find_structure(name, code) is expected


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("edema nCET CET", "wt tc et"),
        ("WT TC ET cavity", "wt tc et"),
        ("ET", "et"),
        ("core", "tc"),
        ("necrosis enhancing", "tc et"),
        ("edema enhancing", "wt et"),
        ("whole necrosis", "wt"),
        ("tumor cerebrum", "wt"),
    ],
)
def test_infer_regions_returns_only_delineated_regions(names, expected):
    assert infer_regions([find_structure(name) for name in names.split()]) == (*expected.split(),)


@pytest.mark.parametrize(
    "names", ["cerebrum", "edema", "necrosis", "nCET CET", "tumor edema", "Segment_1 Segment_2"]
)
def test_infer_regions_rejects_ambiguous_or_incomplete_labels(names):
    with pytest.raises(CaseError, match="Name"):
        infer_regions([find_structure(name) for name in names.split()])
