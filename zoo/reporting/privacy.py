"""Removing the paths of DICOM exports, which may name a patient, from the page's messages."""

from dataclasses import replace

from zoo.reporting.rows import ReportRow
from zoo_core.cases.locations import redact_paths


def redact_private_paths(
    rows: list[ReportRow], notes: list[str]
) -> tuple[list[ReportRow], list[str]]:
    """Return copies of `rows` and `notes` whose messages have tokens in place of private paths."""
    redacted_rows = []
    for row in rows:
        paths = row.private_paths
        redacted_rows.append(
            replace(
                row,
                read_error=redact_paths(row.read_error, paths),
                viewer_error=redact_paths(row.viewer_error, paths),
                warnings=redact_paths(row.warnings, paths),
            )
        )
        notes = redact_paths(notes, paths)
    return redacted_rows, notes
