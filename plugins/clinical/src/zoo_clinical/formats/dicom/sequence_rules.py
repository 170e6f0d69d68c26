"""Classify a stack by its header. ImageType and timing outrank the weighting in a description."""

import re

from pydicom.uid import UID

from zoo_clinical.formats.dicom.headers import SeriesHeader
from zoo_clinical.formats.dicom.stacks import MIN_SLICES, Stack
from zoo_core.cases.sequence_names import parse_sequence_name
from zoo_core.cases.word_matching import find_word

WEIGHTINGS = ("t1", "t2", "flair")

# Series that are never used. Each pattern matches a whole value of ImageType.
_EXCLUDED_IMAGE_TYPES = {
    "a localiser": "LOCALIZER",
    "a diffusion image": "DIFFUSION|ADC|EADC|TRACEW|FA|COLFA|TENSOR",
    "a perfusion or functional image": "PERFUSION|ASL|FMRI|MOSAIC|RCBV|RCBF|MTT|TTP",
    "a susceptibility-weighted image": "SWI|T2_STAR|SW_M_FFE|SW_P_FFE",
    "an angiogram": "TOF|ANGIO|FLOW_ENCODED|M_PCA",
    "a phase image": "P|R|I|PHASE|PHASE MAP|REAL|IMAGINARY",
    "a Dixon fat image": "F|FF|FAT|FAT_FRAC(?:TION)?|WATER_FRAC(?:TION)?",
    "a Dixon opposed-phase image": "OP|OPP_PHASE|OUT_PHASE|OUT_OF_PHASE",
    "a subtraction": "SUB|SUBTRACTION",
    "a mask": "MASK|SEGMENTATION",
    "a parameter map": ".*[ _]MAP",
    "a reformat or projection": (
        "PROJECTION IMAGE|REFORMATTED|MPR|CSA MPR.*|MIP.*|MNIP|MINIP|MAXIMUM|MINIMUM|RESAMPLED"
    ),
    "a screenshot": "SCREEN SAVE|SCREENSHOT",
}
# Workstations add these words to the description of a series whose header they copy.
_DERIVED_SERIES_WORDS = r"reformat\w*|rfmt|roi|contours?|maps?|screen ?(?:save|shot)"
_OTHER_BODY_PARTS = r".*SPINE|ABDOMEN|PELVIS|CHEST|BREAST|HEART|LIVER|PROSTATE|KNEE|SHOULDER|HIP"


def classify_stack(stack: Stack) -> str:
    """Return one of WEIGHTINGS, or else a phrase that says why `stack` is not used."""
    header = stack.header
    if header.modality != "MR":
        return f"not MR but {re.sub(r'[^A-Z]', '', header.modality) or 'of no modality'}"
    if header.is_colour or re.search("Secondary Capture|Spectro|Raw", UID(header.sop_class).name):
        return "a screenshot, or no image"
    for image_kind, pattern in _EXCLUDED_IMAGE_TYPES.items():
        if any(re.fullmatch(pattern, value) for value in header.image_type):
            return image_kind
    name = parse_sequence_name(header.description)
    if name.excluded:
        return name.excluded
    if find_word(_DERIVED_SERIES_WORDS, header.description):
        return "a reformat, mask, map or screenshot"
    if re.fullmatch(_OTHER_BODY_PARTS, header.body_part.upper()):
        return "not of the head"
    if len(stack.frames) < MIN_SLICES and not stack.is_truncated:
        return f"a localiser or a fragment, with under {MIN_SLICES} slices"
    if header.tr and header.te:
        return _classify_by_timing(header)
    return name.weighting or "of unknown weighting, with no TR and TE"


def _classify_by_timing(header: SeriesHeader) -> str:
    """Apply the first rule that holds. TR, TE and TI are in milliseconds."""
    tr, te, ti = header.tr, header.te, header.ti
    is_gradient_echo = _is_gradient_echo(header)
    rules = (
        ("a diffusion image", header.b_value > 0),
        ("echo-planar", "EP" in header.technique),
        ("flair", te >= 60 and (ti >= 1400 or _is_flair_without_ti(header))),
        ("t1", 350 <= ti <= 1500 and te <= 45),
        ("another inversion recovery", ti >= 100 and tr > 1000),
        ("T2*-weighted", is_gradient_echo and te > 12),
        ("a steady-state sequence", tr < 15 and header.flip_angle >= 40),
        ("t1", is_gradient_echo or (tr <= 1000 and te <= 40)),
        ("t2", tr >= 1000 and te >= 60),
    )
    return next((result for result, holds in rules if holds), "proton density or mixed weighting")


def _is_gradient_echo(header: SeriesHeader) -> bool:
    if "GR" in header.technique:
        return header.tr < 1500 or header.te < 60  # A hybrid such as GRASE counts as spin echo.
    return "SE" not in header.technique and (header.tr <= 200 or header.te <= 6)


def _is_flair_without_ti(header: SeriesHeader) -> bool:
    """Some scanners omit the InversionTime of a FLAIR."""
    if header.ti or header.tr < 4000:
        return False
    is_named_flair = parse_sequence_name(header.description).weighting == "flair"
    has_flair_timing = header.tr >= 6000 or "3D" in header.technique
    return "IR" in header.technique or (is_named_flair and has_flair_timing)
