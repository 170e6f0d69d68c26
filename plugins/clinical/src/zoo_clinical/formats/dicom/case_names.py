"""Derive the case ID, patient and visit of each study from its headers."""

import re
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from zoo_clinical.formats.dicom.privacy import assign_patients
from zoo_clinical.formats.dicom.source import CaseNames
from zoo_clinical.formats.dicom.stacks import Study, group_by

_CSV_REMEDY = "To choose its id and patient, list it in a CSV (`zoo check --csv` writes one)."
_UNLINKED = (
    f"The PatientID is blank or no code, so the study is a patient of its own. {_CSV_REMEDY}"
)
_CONFLICT = (
    "Its PatientID also occurs with another name, birth date or sex, so those studies are "
    f"separate patients. {_CSV_REMEDY}"
)
_CODED = "The PatientID is empty or may contain the name or birth date, so a code replaces it."


class StudyNames(NamedTuple):
    """A study's identifiers, and a warning if its patient is not the PatientID."""

    case: CaseNames
    patient_checksum: str
    warnings: tuple[str, ...]


def name_studies(studies: Sequence[Study]) -> dict[Study, StudyNames]:
    """Name each study <patient>_<date>, with its time and then its key added if names collide."""
    patients: dict[Study, tuple[str, str]] = {}
    for group in group_by(studies, lambda study: study.header.identity.id):
        assigned = assign_patients([s.header.identity for s in group], [s.key for s in group])
        patients.update(zip(group, assigned, strict=True))
    candidate_ids = {study: _list_case_ids(study, patients[study][0]) for study in studies}
    id_counts = Counter(name.casefold() for names in candidate_ids.values() for name in names)
    study_names = {}
    for study, case_ids in candidate_ids.items():
        patient, checksum = patients[study]
        case_id = next((name for name in case_ids if id_counts[name.casefold()] == 1), case_ids[-1])
        visit = _format_visit(study, include_time=case_id != case_ids[0])
        warnings = _list_warnings(study, patient)
        study_names[study] = StudyNames(CaseNames(case_id, patient, visit), checksum, warnings)
    return study_names


def _list_case_ids(study: Study, patient: str) -> list[str]:
    file_name = re.sub(r"[^\w.-]+", "-", patient).lstrip(".-")[:80]
    dated_id = f"{file_name}_{study.date or 'undated'}"
    return [dated_id, f"{dated_id}_{study.time}", f"{dated_id}_{study.time}_{study.key}"]


def _list_warnings(study: Study, patient: str) -> tuple[str, ...]:
    identity = study.header.identity
    if patient == identity.id:
        return ()
    if not identity.links_studies:
        return (_UNLINKED,)
    return (_CONFLICT if patient.startswith(f"{identity.id}-") else _CODED,)


def _format_visit(study: Study, include_time: bool) -> str | None:
    """Return the study's date, or date and time, in ISO 8601. Return None if they are invalid."""
    try:
        timestamp = datetime.strptime(study.date + study.time, "%Y%m%d%H%M%S")
    except ValueError:
        return None
    return (timestamp if include_time else timestamp.date()).isoformat()
