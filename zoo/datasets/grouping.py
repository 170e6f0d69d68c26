"""Grouping the images of one directory into visits, by their file names."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from zoo.datasets.case_ids import parse_directory
from zoo.datasets.filename_parsing import ParsedFilename, match_dataset_id, strip_trailing_words
from zoo.datasets.path_patterns import DESCRIPTIVE_WORDS, PATIENT_ID, VISIT_IN_FILENAME
from zoo_core.cases.sequence_names import PROCESSING
from zoo_core.cases.word_matching import find_word
from zoo_core.names import SEQUENCES

Images = Sequence[ParsedFilename]


@dataclass
class ImageGroup:
    """The images of one visit."""

    case_id: str
    images: list[ParsedFilename] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    visit: str = ""
    has_other_visits: bool = False  # whether the directory has more groups with this `case_id`


def group_images(directory: Path, images: Images) -> Iterator[ImageGroup]:
    """Group the `images` of `directory` by case ID and visit. The default ID is the directory's."""
    directory_id = parse_directory(directory).id
    images = _detect_post_contrast(images)
    images = _strip_descriptive_prefixes(images)
    images = _strip_shared_prefix(directory, images)
    images = _separate_by_suffix(images)
    scans = [image for image in images if image.role in SEQUENCES]
    groups: dict[str, ImageGroup] = {}
    is_single_study = _is_single_study(directory, scans)
    for scan in scans:
        case_id = directory_id if is_single_study else scan.case_id or directory_id
        groups.setdefault(case_id, ImageGroup(case_id)).images.append(scan)
    if is_single_study and not _all_names_contain(scans, directory.name):
        warning = f"The files in {directory} have different prefixes, but were read as one case."
        groups[directory_id].warnings.append(warning)

    scan_ids = set(groups)
    sole_id = min(scan_ids) if len(scan_ids) == 1 else None
    has_mask = any(image.role == "mask" and image.case_id in (sole_id, "") for image in images)
    for image in images:
        if image.role in SEQUENCES:
            continue
        case_id = _match_id_prefix(image.case_id, scan_ids) or image.case_id
        case_id = case_id or sole_id or directory_id
        if image.role == "mask" and sole_id == directory_id != case_id and not has_mask:
            if not _is_other_patient(case_id, directory_id):
                case_id = directory_id
                groups[case_id].warnings.append(f"Took {image.path.name} as the reference mask.")
        elif image.role is None and sole_id:
            case_id = sole_id
        if case_id in groups or image.role == "mask":
            groups.setdefault(case_id, ImageGroup(case_id)).images.append(image)
    for group in groups.values():
        yield from _split_by_visit(group)


def make_id_pattern(case_id: str) -> str:
    """Return a regular expression for the IDs that differ from `case_id` only in their numbers."""
    return re.sub(r"\d+", r"\\d+", re.escape(case_id))


def _detect_post_contrast(images: Images) -> Images:
    """Read T1_post_x as a T1ce beside a T2_x or FLAIR_x, where "post" cannot qualify x."""
    other_suffixes = {image.suffix for image in images if image.role in ("t2", "flair")}

    def assign_role(image: ParsedFilename) -> ParsedFilename:
        match = find_word("^post (.+)", image.suffix) if image.role == "t1" else None
        if match and match[1] in other_suffixes:
            return replace(image, role="t1ce")
        return image

    return [assign_role(image) for image in images]


def _strip_descriptive_prefixes(images: Images) -> Images:
    """Remove false case IDs: reg_t1 beside t1 is a variant, and a lone post_T1 is the T1ce."""
    roles_by_id: dict[str, set[str | None]] = defaultdict(set)
    for image in images:
        if image.role in SEQUENCES:
            roles_by_id[image.case_id].add(image.role)
    if len(roles_by_id) < 2:
        return images

    def strip_prefix(image: ParsedFilename) -> ParsedFilename:
        case_id = image.case_id
        timing = find_word("(pre|post)$", case_id)
        if timing and roles_by_id.get(case_id) == {"t1"}:
            role = "t1ce" if image.role == "t1" and timing[1].lower() == "post" else image.role
            case_id = strip_trailing_words(case_id[: timing.start()], DESCRIPTIVE_WORDS)
            return replace(image, case_id=case_id, role=role)
        if image.variant:
            case_id = strip_trailing_words(case_id, PROCESSING)
        return replace(image, case_id=case_id) if case_id in roles_by_id else image

    return [strip_prefix(image) for image in images]


def _strip_shared_prefix(directory: Path, images: Images) -> Images:
    """Clear a case ID that all scans share and that is only a word, such as the "new" of new_t1."""
    case_ids = {image.case_id for image in images if image.role in SEQUENCES}
    if len(case_ids) != 1:
        return images
    prefix = case_ids.pop()
    is_numbered_id = any(map(str.isdigit, prefix)) and not match_dataset_id(directory.name)
    if is_numbered_id or match_dataset_id(prefix):
        return images
    return [replace(image, case_id="") if image.case_id == prefix else image for image in images]


def _separate_by_suffix(images: Images) -> Images:
    """Separate sets by suffix: t1_001 and t1_002 are two cases, and t1_new is a variant of t1."""
    roles: dict[str, dict[str, set[str | None]]] = defaultdict(lambda: defaultdict(set))
    for image in images:
        is_plain = not (image.variant or image.visit or match_dataset_id(image.case_id))
        if image.role in SEQUENCES and is_plain:
            roles[image.case_id][image.suffix].add(image.role)

    def apply_suffix(image: ParsedFilename) -> ParsedFilename:
        roles_by_suffix = roles.get(image.case_id, {})
        if not image.suffix or image.suffix not in roles_by_suffix or len(roles_by_suffix) < 2:
            return image
        role_sets = roles_by_suffix.values()
        if min(map(len, role_sets)) < 2 or not set.intersection(*role_sets):
            return image
        if "" in roles_by_suffix and not any(map(str.isdigit, image.suffix)):
            return replace(image, rank=image.rank + 1, variant=image.suffix)
        return replace(image, case_id=f"{image.case_id}_{image.suffix}".lstrip("_"))

    return [apply_suffix(image) for image in images]


def _is_single_study(directory: Path, scans: Images) -> bool:
    """Return True if the differing prefixes of `scans` are series names rather than case IDs.

    A DICOM converter gives each series its own prefix, whereas a case ID repeats across sequences.
    """
    prefixes, roles = {scan.case_id for scan in scans}, {scan.role for scan in scans}
    if len(prefixes) < 2 or len(roles) < 2 or any(map(match_dataset_id, prefixes)):
        return False
    for pattern in (PATIENT_ID, VISIT_IN_FILENAME):
        matches = [find_word(pattern, prefix) for prefix in prefixes]
        if len({match.group() if match else None for match in matches}) > 1:
            return False
    is_named_after_directory = "" in prefixes or _all_names_contain(scans, directory.name)
    return len(prefixes) == len(scans) or (is_named_after_directory and len(roles) == len(scans))


def _all_names_contain(images: Images, text: str) -> bool:
    return all(text in image.path.name for image in images)


def _match_id_prefix(name: str, case_ids: Collection[str]) -> str | None:
    """Return the longest of `case_ids` that starts `name` and that no digit follows."""
    ends = [match.start() for match in re.finditer(r"[\W_](?=\D*$)|$", name)]
    return next((name[:end] for end in reversed(ends) if name[:end] in case_ids), None)


def _is_other_patient(name: str, case_id: str) -> bool:
    """Return True if `name` is a public dataset's ID, or has the pattern of `case_id`."""
    return bool(match_dataset_id(name) or re.match(make_id_pattern(case_id), name, re.IGNORECASE))


def _split_by_visit(group: ImageGroup) -> Iterator[ImageGroup]:
    """Split a group by the visits of its scans: P01_t1_2020 and P01_flair_2021 are two."""
    scans = [image for image in group.images if image.role in SEQUENCES]
    # The date of a mask beside one visit's scans may be that of its annotation, so it is ignored.
    visits = sorted({image.visit for image in scans or group.images})
    # Beside a series number such as 301, the number 2001 is not a year.
    has_series_numbers = any(scan.suffix[-1:].isdigit() and not scan.visit for scan in scans)
    if len(visits) == 1 or (has_series_numbers and max(map(len, visits)) == len("2001")):
        yield replace(group, visit=visits[0])
        return
    for visit in visits:
        images = [image for image in group.images if image.visit == visit]
        yield replace(group, images=images, visit=visit, has_other_visits=True)
