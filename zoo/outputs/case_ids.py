"""Stable case IDs.

Discovery qualifies IDs that collide, so they depend on the whole cohort. A study that has a
stored result keeps that result's ID when other studies join or leave the cohort.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import count

from zoo.outputs.privacy import get_source_entries, reveal_entry
from zoo.outputs.record import ResultRecord
from zoo.outputs.store import OutputStore
from zoo_core.cases import Case
from zoo_core.cases.case import MaskFile
from zoo_core.images.sources import SourceEntry


def restore_case_ids(
    store: OutputStore, cases: Sequence[Case], explicit_ids: Collection[str] = ()
) -> list[Case]:
    """Return `cases` in order, each with the ID of its stored result. Nothing is written.

    A case whose ID is in `explicit_ids` was named by the user, and is never renamed.
    """
    records = {saved.id: saved.record for saved in store.iter_results()}
    stored_ids = _match_records(records, cases, explicit_ids)
    claimed_ids = {case_id.casefold() for case_id in stored_ids.values()}
    used_ids = {case_id.casefold() for case_id in [*records, *(case.id for case in cases)]}
    restored = []
    for case in cases:
        if case.id in explicit_ids:
            restored.append(case)
        elif case.id in stored_ids:
            restored.append(_restore_identity(case, records[stored_ids[case.id]]))
        elif case.id.casefold() in claimed_ids:
            # Discovery gave a new study the ID that another study of this cohort keeps.
            numbered_ids = (f"{case.id}_{number}" for number in count(2))
            new_id = next(case_id for case_id in numbered_ids if case_id.casefold() not in used_ids)
            restored.append(replace(case, id=new_id))
        else:
            restored.append(case)
    return restored


def map_reference_ids(store: OutputStore, references: Sequence[MaskFile]) -> dict[str, str]:
    """Map the ID of each reference mask to that of its study's result, where they differ."""
    cases = [mask.case for mask in references if mask.case and mask.has_scans]
    pairs = zip(cases, restore_case_ids(store, cases), strict=True)
    return {case.id: restored.id for case, restored in pairs if case.id != restored.id}


def _match_records(
    records: dict[str, ResultRecord], cases: Sequence[Case], explicit_ids: Collection[str]
) -> dict[str, str]:
    """Map discovered IDs to stored IDs. Only a case that may have been renamed is hashed."""
    entries_by_id = {case.id: get_source_entries(case) for case in cases}
    stored_ids = {
        case_id: case_id
        for case_id in entries_by_id.keys() & records.keys()
        if case_id in explicit_ids or _has_same_sources(records[case_id], entries_by_id[case_id])
    }
    unclaimed = {case_id: records[case_id] for case_id in records if case_id not in stored_ids}
    for case in cases:
        if case.id in stored_ids or case.id in explicit_ids:
            continue
        entries = entries_by_id[case.id]
        candidate_ids = [
            case_id
            for case_id, record in unclaimed.items()
            if _differ_by_qualifier(case_id, case.id) or _has_same_sources(record, entries)
        ]
        if set(candidate_ids) <= {case.id}:
            continue
        digests = case.compute_digests()
        # The case's own ID is tried first.
        for case_id in sorted(candidate_ids, key=lambda candidate_id: candidate_id != case.id):
            if unclaimed[case_id].matches_inputs(digests, entries):
                stored_ids[case.id] = case_id
                del unclaimed[case_id]
                break
    return stored_ids


def _has_same_sources(record: ResultRecord, entries: dict[str, SourceEntry]) -> bool:
    """Return True if `entries` has each sequence of `record` at its recorded location."""
    return bool(record.sequences) and all(
        _is_same_source(recorded, entries.get(name)) for name, recorded in record.sequences.items()
    )


def _is_same_source(recorded: SourceEntry, entry: SourceEntry | None) -> bool:
    if isinstance(recorded, dict) and isinstance(entry, dict) and "key" in recorded:
        return recorded["key"] == entry.get("key")  # A DICOM series has one key wherever it is.
    return reveal_entry(recorded) == entry


def _differ_by_qualifier(first_id: str, second_id: str) -> bool:
    """Return True if one ID contains the other, as "north_P1" contains "P1"."""
    return f"_{first_id}_" in f"_{second_id}_" or f"_{second_id}_" in f"_{first_id}_"


def _restore_identity(case: Case, record: ResultRecord) -> Case:
    """Return `case` with the record's ID, and its patient and visit if those are more specific.

    A run on part of a cohort would otherwise drop the site from a patient, or a visit's time.
    """
    patient, visit = case.patient, case.visit
    if patient and record.patient and record.patient.endswith(f"_{patient}"):
        patient = record.patient
    if visit and record.visit and record.visit.startswith(f"{visit}T"):
        visit = record.visit
    return replace(case, id=record.case, patient=patient, visit=visit)
