"""Finding masks to score: references, or any tool's predictions."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from zoo.datasets.case_ids import assign_patient_and_visit, disambiguate_case_ids, parse_directory
from zoo.datasets.dataset_json import read_dataset_json
from zoo.datasets.decathlon import build_channel_cases, is_multichannel_image
from zoo.datasets.directory_listing import Listing, read_sidecar_convention, walk_directory
from zoo.datasets.discovery import partition_images, validate_input_path
from zoo.datasets.explicit_paths import make_absolute
from zoo.datasets.file_selection import apply_dataset_metadata, build_directory_cases
from zoo.datasets.filename_parsing import parse_filename, strip_image_extension
from zoo.datasets.manifest import is_manifest, read_manifest
from zoo.datasets.private_cases import protect_neighbours
from zoo.datasets.reader_dispatch import find_with_readers
from zoo_core.cases.case import Case, MaskFile
from zoo_core.cases.readers import Found
from zoo_core.errors import CaseError
from zoo_core.images.sources import find_reader, get_image_extension
from zoo_core.names import SEQUENCES

SIDECAR_SOURCE = "its sidecar"


def find_masks(path: str | Path, *, predicted: bool = False) -> list[MaskFile]:
    """Find the masks in `path`. An unusable one is returned with its `error` set.

    Args:
        path: A dataset, a directory of `<id>.nii.gz`, an output directory, a manifest or one mask.
        predicted: Whether the masks are predictions, which a dataset.json may label differently.

    Raises:
        CaseError: If `path` is unreadable or contains no mask.
    """
    root = make_absolute(path)
    validate_input_path(root)
    if root.is_dir():
        cases = _find_directory_masks(root, predicted)
    elif is_manifest(root):
        cases = read_manifest(root)
    elif convention := read_sidecar_convention(root):
        cases = [_make_case_from_output_mask(root, convention)]
    elif not get_image_extension(root.name) and find_reader(root):
        cases = _select_reader_masks(find_with_readers([root]), predicted)
    else:
        image = parse_filename(root)
        image = image if image.role == "mask" else replace(image, role=None)
        cases = list(_find_listing_masks(Listing(root.parent, [image]), predicted))
    # Cases with scans are disambiguated together, mask or not, to get the IDs that `segment` gave.
    with_scans = disambiguate_case_ids(case for case in cases if case.sequences)
    with_scans = [case for case in with_scans if case.reference or case.error]
    used_ids = {case.id for case in with_scans}
    without_scans = disambiguate_case_ids(
        case
        for case in cases
        if not case.sequences and (case.reference or case.error) and case.id not in used_ids
    )
    if not (with_scans or without_scans):
        raise CaseError(
            f"No masks in {root}. Expected files named like <id>.nii.gz or <id>_seg.nii.gz."
        )
    return [case.to_mask_file() for case in (*with_scans, *without_scans)]


def _find_directory_masks(root: Path, predicted: bool) -> list[Case]:
    """Return the masks in `root` and its subdirectories, ignoring nested masks that zoo wrote.

    If `root` itself is an output directory, its subdirectories are not searched.
    """
    descendants = walk_directory(root)
    root_listing = next(descendants)
    output_masks = root_listing.output_masks
    listings = [root_listing] if output_masks else [root_listing, *descendants]
    cases = [case for listing in listings for case in _find_listing_masks(listing, predicted)]
    found = find_with_readers([path for listing in listings for path in listing.other_files])
    cases = protect_neighbours(cases, found) + _select_reader_masks(found, predicted)
    if output_masks:
        cases = [case for case in cases if not case.sequences]
    return cases + [_make_case_from_output_mask(*item) for item in output_masks.items()]


def _find_listing_masks(listing: Listing, predicted: bool) -> Iterator[Case]:
    """Yield the cases of one directory, including those without a mask or with an `error`."""
    directory = listing.directory
    if listing.error:
        yield Case(parse_directory(directory).id, error=listing.error)
    if not listing.images:
        return
    # Only 4D files count as channels here, since case_0000 and case_0001 may be two masks.
    named, indexed = partition_images(listing, is_multichannel_image)
    metadata = read_dataset_json(directory, predicted=predicted)
    for case in build_channel_cases(indexed, metadata, None):
        yield replace(case, error=None)  # Scoring does not need the channel order.
    cases = list(build_directory_cases(directory, named, for_masks=True, predicted=predicted))
    yield from cases
    if any(image.role in SEQUENCES for image in named):
        return
    # In a directory without scans, an image whose name states no role is a mask too.
    case_ids = {case.id for case in cases}
    for image in named:
        case_id = image.case_id or parse_directory(directory).id
        if image.role is None or (image.role == "unspecified_mask" and case_id not in case_ids):
            case = apply_dataset_metadata(Case(case_id, {}, image.path), metadata, trust_id=False)
            yield assign_patient_and_visit(case, directory)


def _select_reader_masks(found: Found, predicted: bool) -> list[Case]:
    """Return the masks that the file format readers found, as cases.

    Unless `predicted` is set, a case with scans contributes only its `reference`.
    """
    with_scans = [] if predicted else found.cases
    case_ids = {case.id for case in with_scans}
    masks = [mask for mask in found.masks if mask.id not in case_ids]
    return [*(case for case in with_scans if case.reference), *masks]


def _make_case_from_output_mask(path: Path, convention: str) -> Case:
    case_id = strip_image_extension(path.name)
    return Case(case_id, {}, path, convention, convention_source=SIDECAR_SOURCE)
