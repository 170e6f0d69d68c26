"""Collecting the cases of a report: results, failures, references and scans."""

from dataclasses import replace
from pathlib import Path

from zoo.datasets.discovery import find_cases
from zoo.datasets.mask_discovery import find_masks
from zoo.evaluation.scoring import resolve_reference_conventions
from zoo.measurement.api import resolve_prediction_conventions
from zoo.measurement.measurements import MaskMeasurements
from zoo.outputs.case_ids import map_reference_ids, restore_case_ids
from zoo.outputs.mask_loading import find_predictions, find_stored_result
from zoo.outputs.store import CaseFailure, OutputStore
from zoo.reporting.rows import ReportRow
from zoo_core.cases.case import MaskFile
from zoo_core.errors import CaseError, ZooError, some

NO_PREDICTION = "There is a reference but no prediction, so the case counts with the worst scores."


def collect_rows(
    store: OutputStore,
    reference: str | Path | None,
    scans: str | Path | None,
    prediction_labels: str | None,
    reference_labels: str | None,
) -> tuple[list[ReportRow], list[str]]:
    """Return an unmeasured row for every case in `store`, and notes about the whole cohort.

    The arguments are those of `zoo.report`.
    """
    if not store.directory.is_dir():
        raise ZooError(f"{store.directory} is not a directory. Give the output of `zoo segment`.")
    failures = store.list_results_and_failures()[1]
    masks = find_predictions(store.directory)
    predicted_ids = {mask.id for mask in masks}
    notes, references = [], []
    if reference is None:
        try:
            recorded = find_recorded_references(masks, failures)
            references = resolve_reference_conventions(recorded, reference_labels, predicted_ids)
        except CaseError as error:  # Scores were not requested, so the report is still written.
            notes.append(f"Not scored. {error}")
    else:
        references = find_given_references(store, reference, predicted_ids)
        references = resolve_reference_conventions(references, reference_labels, predicted_ids)

    given_cases = restore_case_ids(store, find_cases([scans])) if scans else []
    given_by_id = {case.id: case for case in given_cases}
    reference_cases = {mask.id: mask.case for mask in references}
    rows = {}
    for mask in resolve_prediction_conventions(masks, prediction_labels, references):
        result, reference_case = find_stored_result(mask), reference_cases.get(mask.id)
        if reference_case and result and result.record.patient:
            # The record may hold a pseudonym, which the reference's directory name would reveal.
            reference_case = replace(reference_case, patient="", visit=None)
        scan_sources = (given_by_id.get(mask.id), reference_case)
        rows[mask.id] = ReportRow(mask.id, MaskMeasurements(store, mask, result, scan_sources))
        for case in (given_by_id.get(mask.id), result.case if result else None):
            if case:
                rows[mask.id].private_paths += case.private_paths
    for failure in failures:
        rows.setdefault(failure.case, ReportRow(failure.case)).run_error = failure.error
    for mask in references:
        rows.setdefault(mask.id, ReportRow(mask.id, warnings=[NO_PREDICTION])).reference = mask
        if mask.case:
            rows[mask.id].private_paths += mask.case.private_paths
    return list(rows.values()), notes


def find_given_references(
    store: OutputStore, path: str | Path, predicted_ids: set[str]
) -> list[MaskFile]:
    """Return the masks in `path` under the store's case IDs. Raise a CaseError if none matches."""
    references = find_masks(path)
    stored_ids = map_reference_ids(store, references)
    references = [replace(mask, id=stored_ids.get(mask.id, mask.id)) for mask in references]
    if predicted_ids and predicted_ids.isdisjoint(mask.id for mask in references):
        raise CaseError(
            f"No case in {store.directory} ({some(sorted(predicted_ids))}) is among the references "
            f"in {path} ({some(mask.id for mask in references)}). Check the directory."
        )
    return references


def find_recorded_references(masks: list[MaskFile], failures: list[CaseFailure]) -> list[MaskFile]:
    """Return the references that were beside the scans at segmentation, if they still exist."""
    paths = {failure.case: failure.reference_path for failure in failures}
    for mask in masks:
        if result := find_stored_result(mask):
            paths[mask.id] = result.record.reference_path
    return [
        replace(find_masks(path)[0], id=case_id)
        for case_id, path in paths.items()
        if path and path.is_file()
    ]
