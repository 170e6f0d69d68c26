"""Parsing an image's file name into its case ID, visit and role."""

import re
from dataclasses import dataclass
from pathlib import Path

from zoo.datasets.bids import classify_bids_name
from zoo.datasets.file_roles import classify_name
from zoo.datasets.path_patterns import DESCRIPTIVE_WORDS, PREDICTION_WORDS, VISIT, VISIT_IN_FILENAME
from zoo_core.cases.datasets import BIDS, DATASETS, Dataset
from zoo_core.cases.word_matching import find_word
from zoo_core.errors import CaseError
from zoo_core.images.sources import NIFTI_EXTENSIONS, Source, get_image_extension, open_volume

_DATASET_ID = re.compile(rf"(?:{'|'.join(row.id for row in DATASETS)})(?![^\W_])", re.IGNORECASE)
_DATASET_PATTERNS = [(re.compile(dataset.id, re.IGNORECASE), dataset) for dataset in DATASETS]
_NON_NIFTI_PENALTY = 5  # large enough that a NIfTI file always outranks its copy in another format


@dataclass(frozen=True)
class ParsedFilename:
    """An image file and what its name states. See `FileClassification` for the shared fields."""

    path: Path
    case_id: str  # "" if the name has none
    role: str | None
    rank: int = 0
    variant: str = ""
    skip_reason: str | None = None
    suffix: str = ""
    visit: str = ""  # a date or visit that is not part of `case_id`


def strip_image_extension(filename: str) -> str:
    """Remove an image extension such as ".nii.gz", and keep any other dots."""
    return filename[: len(filename) - len(get_image_extension(filename))]


def match_dataset_id(name: str) -> str | None:
    """Return the case ID of a public dataset that `name` starts with, or None."""
    match = _DATASET_ID.match(name)
    return match.group() if match else None


def identify_dataset(case_id: str, sample: Path | Source | None = None) -> Dataset | None:
    """Return the public dataset of `case_id`. The image `sample` separates releases by shape."""
    for pattern, dataset in _DATASET_PATTERNS:
        if pattern.fullmatch(case_id) and (
            dataset.sorted_shape is None or dataset.sorted_shape == _read_sorted_shape(sample)
        ):
            return dataset
    return None


def split_case_id(case_id: str) -> tuple[str, str | None]:
    """Split a public dataset's ID, or one such as P01_baseline, into (patient, visit).

    Returns ("", None) for any other ID.
    """
    for pattern, _ in _DATASET_PATTERNS:
        if match := pattern.fullmatch(case_id):
            return (match[1], match[2]) if match.groups() else (case_id, None)
    visit = find_word(rf"(?<=.[\W_])(?:{VISIT})$", case_id)
    return (case_id[: visit.start()].rstrip(" _-."), visit.group()) if visit else ("", None)


def parse_filename(path: Path) -> ParsedFilename:
    """Parse the name of the image at `path`, without opening the file."""
    stem, directory_name = strip_image_extension(path.name), path.parent.name
    dataset_id = match_dataset_id(stem)
    case_id = dataset_id or (directory_name if _is_id_prefix(directory_name, stem) else "")
    # Words inside a case ID, such as the "post" of "ses-post", do not describe the file.
    remainder = stem[len(case_id) :]
    is_bids = dataset_id and case_id[:4].lower() == "sub-" and identify_dataset(case_id) is BIDS
    image = classify_bids_name(remainder) if is_bids else classify_name(remainder)
    if not dataset_id and image.role:
        # The text before the role, as in "p1/p1_visit2_t1", may distinguish two cases.
        case_id = strip_trailing_words(case_id + image.prefix, DESCRIPTIVE_WORDS) or case_id
    elif not dataset_id:
        case_id = strip_trailing_words(stem, PREDICTION_WORDS)

    visit = ""
    if not is_bids:
        match = find_word(VISIT_IN_FILENAME, remainder if dataset_id else image.suffix)
        visit = match["visit"] if match else ""
    rank, variant = image.rank, image.variant
    extension = get_image_extension(path.name)
    if extension not in (*NIFTI_EXTENSIONS, ""):
        rank, variant = rank + _NON_NIFTI_PENALTY, variant + extension
    return ParsedFilename(
        path, case_id, image.role, rank, variant, image.skip_reason, image.suffix, visit
    )


def strip_trailing_words(text: str, pattern: str) -> str:
    """Remove from the end of `text` all separators and all words that match `pattern`."""
    text = text.rstrip(" _-.+([")
    match = find_word(rf"(?:{pattern})$", text)
    return strip_trailing_words(text[: match.start()], pattern) if match else text


def _is_id_prefix(prefix: str, stem: str) -> bool:
    """Return True if `stem` is `prefix`, a separator, and then words that state a role."""
    remainder = stem[len(prefix) :]
    if not stem.startswith(prefix) or remainder[:1].isalnum():
        return False
    return classify_name(remainder).role is not None


def _read_sorted_shape(sample: Path | Source | None) -> tuple[int, ...] | None:
    try:
        return None if sample is None else tuple(sorted(open_volume(sample).shape))
    except CaseError:
        return None  # Reading the case reports this error.
