"""Deriving a case's ID, patient and visit from its directories, and making IDs unique."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from zoo.datasets.filename_parsing import match_dataset_id, split_case_id
from zoo.datasets.path_patterns import GENERIC_DIRECTORY, INTERMEDIATE_DIRECTORY, VISIT_DIRECTORY
from zoo_core.cases.case import Case
from zoo_core.cases.datasets import BIDS
from zoo_core.cases.word_matching import is_word
from zoo_core.errors import some


class CaseIdentifiers(NamedTuple):
    """The `id`, `patient` and `visit` fields of a `Case`."""

    id: str
    patient: str = ""
    visit: str | None = None


@lru_cache(256)
def parse_directory(directory: Path) -> CaseIdentifiers:
    """Derive identifiers from the absolute path `directory`, such as P1/baseline/anat.

    The whole path is used, so the result does not depend on where discovery started.
    """
    parent_is_visit = is_word(VISIT_DIRECTORY, directory.parent.name)
    if dataset_id := match_dataset_id(directory.name):
        if parent_is_visit:
            return CaseIdentifiers(dataset_id, dataset_id, directory.parent.name)
        return CaseIdentifiers(dataset_id)
    visits: list[str] = []
    is_generic = False
    for name in reversed(directory.parts[1:]):
        if is_word(VISIT_DIRECTORY, name):
            visits.insert(0, name)
        elif is_word(GENERIC_DIRECTORY, name):
            is_generic = True
        elif not is_word(INTERMEDIATE_DIRECTORY, name):
            patient = match_dataset_id(name) or name
            if visits:
                return CaseIdentifiers("_".join([patient, *visits]), patient, "_".join(visits))
            if is_generic:
                return CaseIdentifiers(patient)
            break
    if parent_is_visit and not visits:
        return CaseIdentifiers(directory.name, directory.name, directory.parent.name)
    return CaseIdentifiers(directory.name)


def assign_patient_and_visit(case: Case, directory: Path) -> Case:
    """Return `case` with `directory`, and the patient and visit that its ID or `directory` states.

    If the case ID names only the patient, the visit may be appended to it.
    """
    case = replace(case, directory=directory)
    if case.visit:
        return case
    from_path = parse_directory(directory)
    patient, visit = split_case_id(case.id)
    if from_path.visit and case.id == from_path.id and not match_dataset_id(case.id):
        return replace(case, patient=from_path.patient, visit=from_path.visit)
    if visit or not from_path.visit:
        return replace(case, patient=patient, visit=visit)
    # The files are named after the patient, and the directory after the visit.
    case_id = from_path.id if case.id == from_path.patient and not case.dataset else case.id
    return replace(case, id=case_id, patient=case.id, visit=from_path.visit)


def disambiguate_case_ids(cases: Iterable[Case]) -> list[Case]:
    """Return one case per ID, adding the visit or the differing directories to IDs that collide.

    Cases that still collide are replaced by a single case with an `error`.
    """
    qualified = [case for group in _group_by_id(cases) for case in _qualify_ids(group)]
    return [
        group[0] if len(group) == 1 else _make_collision_error(group)
        for group in _group_by_id(qualified)
    ]


def _group_by_id(cases: Iterable[Case]) -> Iterable[list[Case]]:
    """Group distinct cases by ID, ignoring letter case as many file systems do."""
    groups: dict[str, list[Case]] = defaultdict(list)
    for case in cases:
        group = groups[case.id.casefold()]
        if not any(_is_same_case(case, other) for other in group):
            group.append(case)
    return groups.values()


def _qualify_ids(cases: list[Case]) -> Sequence[Case]:
    """Make the shared ID of `cases` unique if possible, or else return them unchanged."""
    paths = [case.directory.parts[1:] for case in cases if case.directory]
    has_explicit_id = len(paths) < len(cases)
    # Two masks with one ID stay ambiguous, since either may be the prediction for that case.
    if len(cases) == 1 or has_explicit_id or not any(case.sequences for case in cases):
        return cases
    if len({case.visit for case in cases if case.visit}) == len(cases):
        return [replace(case, id=f"{case.id}_{case.visit}") for case in cases]
    common_names = set(paths[0]).intersection(*paths)
    shared_id = cases[0].id.casefold()
    distinct_names = [
        [name for name in path if name not in common_names and name.casefold() != shared_id]
        for path in paths
    ]
    for count in range(1, max(map(len, distinct_names)) + 1):
        prefixes = ["".join(f"{name}_" for name in names[-count:]) for names in distinct_names]
        if len({prefix.casefold() for prefix in prefixes}) == len(cases):
            return list(map(_add_prefix, cases, prefixes, strict=True))
    return cases


def _add_prefix(case: Case, prefix: str) -> Case:
    """Prepend `prefix` to the case ID, and to a patient ID that is not globally unique."""
    # Two hospitals may each have a P01, but a public dataset's patient ID is globally unique.
    is_local_patient = case.patient and case.dataset in (None, BIDS.name)
    patient = prefix + case.patient if is_local_patient else case.patient
    return replace(case, id=prefix + case.id, patient=patient)


def _make_collision_error(cases: list[Case]) -> Case:
    locations = [str(next(iter(case.get_files()), case.directory or case.error)) for case in cases]
    error = f"{len(cases)} cases have this id: {some(locations)}. Give each its own id in a CSV."
    return replace(cases[0], error=error)


def _is_same_case(first: Case, second: Case) -> bool:
    """Detect a case that was found twice, through overlapping inputs or a symbolic link."""
    files = [[path.resolve() for path in case.get_files()] for case in (first, second)]
    return (first.id, first.error, files[0]) == (second.id, second.error, files[1])
