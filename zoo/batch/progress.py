"""The log of a run: one line for each case, and then each kind of warning once."""

import logging
import re
import time
from collections import defaultdict
from datetime import timedelta

from zoo.batch.job import CaseOutcome
from zoo.outputs.result import format_volumes
from zoo.outputs.store import OutputStore
from zoo_core.errors import some

logger = logging.getLogger(__name__)

# Warnings are of one kind if they differ only in paths, path tokens and numbers.
_CASE_SPECIFIC_PATTERN = re.compile(r"\S*[/\\{]\S*|\S+\.nii\S*|\b\d+(\.\d+)?")


class ProgressLog:
    """Logs the outcomes of `case_count` cases whose results are written to `store`."""

    def __init__(self, store: OutputStore, case_count: int) -> None:
        self._store, self._case_count = store, case_count
        self._finished_count = self._segmented_count = 0
        self._start_time = time.monotonic()
        self._warnings_by_kind: dict[str, list[tuple[str, str]]] = defaultdict(list)

    def log_outcome(self, outcome: CaseOutcome) -> None:
        """Log the case's status and the time left, and collect its warnings."""
        self._finished_count += 1
        saved = None if outcome.failure else self._store.get_result(outcome.case)
        if saved is None:
            status = f"FAILED. {outcome.failure.error}" if outcome.failure else "has no result"
        elif outcome.skipped:
            status = "kept, since its mask was edited" if saved.edited else "already done"
        else:
            status = format_volumes(saved.record.volumes_ml)
            self._segmented_count += 1
            for warning in saved.record.warnings:
                kind = _CASE_SPECIFIC_PATTERN.sub("", warning)
                self._warnings_by_kind[kind].append((outcome.case, warning))
        if self._segmented_count == 0:
            self._start_time = time.monotonic()  # Skipped cases do not count towards the rate.
        position = f"[{self._finished_count}/{self._case_count}]"
        level = logging.WARNING if outcome.failure else logging.INFO
        logger.log(level, "%s %s: %s%s", position, outcome.case, status, self._format_time_left())

    def log_warnings(self) -> None:
        """Log each kind of warning once, with the cases that have it."""
        for entries in self._warnings_by_kind.values():
            case_ids = list(dict.fromkeys(case_id for case_id, _ in entries))
            first_id, first_warning = entries[0]
            subject = (
                first_id if len(case_ids) == 1 else f"{len(case_ids)} cases ({some(case_ids)})"
            )
            if any(warning != first_warning for _, warning in entries):
                subject += f", first of {len(entries)} similar"
            logger.warning("Warning for %s: %s", subject, first_warning)

    def _format_time_left(self) -> str:
        remaining_count = self._case_count - self._finished_count
        if self._segmented_count == 0 or remaining_count == 0:
            return ""
        seconds_per_case = (time.monotonic() - self._start_time) / self._segmented_count
        return f" ({timedelta(seconds=round(seconds_per_case * remaining_count))} left)"
