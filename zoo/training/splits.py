"""Splitting cases by patient, and detecting leakage between splits."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable

from zoo_core.cases import Case
from zoo_core.errors import CaseError


def check_patient_overlap(
    training: Iterable[tuple[Case, str]],
    validation: Iterable[tuple[Case, str]],
    parent_fingerprints: Collection[str],
) -> None:
    """Raise a CaseError if a validation patient is in the training set, or in the parent's.

    `training` and `validation` pair each case with the fingerprint of its mask.
    """
    training = list(training)
    by_fingerprint = {fingerprint: case for case, fingerprint in training}
    by_patient_id = {case.patient_id.casefold(): case for case, _ in training}
    by_explicit_patient = {case.patient.casefold(): case for case, _ in training if case.patient}
    for case, fingerprint in validation:
        # Equal directory names, such as 001, identify a patient only if one is a known patient ID.
        by_name = by_patient_id if case.patient else by_explicit_patient
        if duplicate := by_fingerprint.get(fingerprint) or by_name.get(case.patient_id.casefold()):
            raise CaseError(
                f"{case.id} is in the validation set, and the same patient is in the training set "
                f"as {duplicate.id}. Remove it from one of them."
            )
        if fingerprint in parent_fingerprints:
            raise CaseError(
                f"{case.id} is in the validation set, but the model being fine-tuned trained on "
                "it. Validate on other cases."
            )


def split_by_patient(cases: Iterable[Case], fold_count: int) -> list[list[Case]]:
    """Split `cases` into `fold_count` folds, grouped by patient ID and ordered by its SHA-256."""
    cases_by_patient = defaultdict(list)
    for case in cases:
        cases_by_patient[case.patient_id.casefold()].append(case)
    patients = sorted(cases_by_patient, key=lambda id: hashlib.sha256(ascii(id).encode()).digest())
    return [
        [case for patient in patients[fold::fold_count] for case in cases_by_patient[patient]]
        for fold in range(fold_count)
    ]
