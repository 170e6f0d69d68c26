"""A reviewer's verdicts, which the report exports as CSV. Each applies to one version of a mask."""

import logging
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from unicodedata import normalize

from zoo.outputs.store import OutputStore
from zoo.tables import read_csv, write_csv
from zoo_core.errors import ZooError, some

logger = logging.getLogger(__name__)

VERDICTS_FILE = "verdicts.csv"
COLUMNS = ("case", "verdict", "note", "mask", "time")
VERDICTS = ("accepted", "to correct", "rejected")
OUTDATED = "outdated"
NO_MASK = "none"  # the mask hash of a case that has no mask


@dataclass(frozen=True)
class Verdict:
    """One row of a verdicts file."""

    verdict: str = ""
    note: str = ""
    mask: str = ""  # the hash of the reviewed mask; if empty, the verdict applies to any mask
    time: str = ""  # when it was given, in ISO 8601 and UTC; may be empty

    def is_older_than(self, other: Verdict) -> bool:
        """Return True if this imported verdict predates the stored verdict `other`."""
        if self.time and other.time:
            return self.time < other.time  # Normalised times sort as text.
        # Only the reports of earlier releases export a mask hash without a time.
        return bool(other.time and self.mask)

    def for_mask(self, mask_hash: str) -> Verdict:
        """Return this verdict if it applies to the mask with `mask_hash`, else an outdated one."""
        if not self.verdict or self.mask in ("", mask_hash):
            return self
        note = f"Before the mask changed: {self.verdict}. {self.note}".strip()
        return Verdict(OUTDATED, note, time=self.time)


def load_stored_verdicts(store: OutputStore) -> dict[str, Verdict]:
    """Return the verdicts that are stored in the output directory, by case ID."""
    path = store.directory / VERDICTS_FILE
    return read_verdicts(path) if path.exists() else {}


def import_verdicts(store: OutputStore, path: Path, mask_hashes: Mapping[str, str]) -> None:
    """Merge the verdicts in `path` into the stored ones, unless those are newer, and log it.

    Raises:
        ZooError: If `path` is invalid, or names a case that is not a key of `mask_hashes`.
    """
    imported = match_verdicts_to_cases(read_verdicts(path), mask_hashes)
    if unknown_ids := [case_id for case_id in imported if case_id not in mask_hashes]:
        raise ZooError(
            f"{path} has verdicts on cases that are not in {store.directory}: {some(unknown_ids)}. "
            "Check that the file belongs to this directory, or remove those rows."
        )
    verdicts = match_verdicts_to_cases(load_stored_verdicts(store), mask_hashes)
    added, replaced, skipped = [], [], []
    for case_id, verdict in imported.items():
        stored = verdicts.get(case_id)
        if stored is None:
            added.append(case_id)
        elif verdict.is_older_than(stored):
            skipped.append(case_id)
            continue
        elif verdict != stored:
            replaced.append(case_id)
        verdicts[case_id] = verdict
    rows = [{"case": case_id, **asdict(verdict)} for case_id, verdict in sorted(verdicts.items())]
    store.publish_file(VERDICTS_FILE, partial(write_csv, rows=rows, columns=COLUMNS))
    outcomes = ("added", "replaced", "skipped, because the stored ones are newer")
    for outcome, case_ids in zip(outcomes, (added, replaced, skipped), strict=True):
        if case_ids:
            logger.info("Verdicts %s (%d): %s.", outcome, len(case_ids), some(case_ids))


def match_verdicts_to_cases(
    verdicts: Mapping[str, Verdict], mask_hashes: Mapping[str, str]
) -> dict[str, Verdict]:
    """Restore, by the mask hash, each case ID that a spreadsheet has changed (007 to 7)."""
    matched = {}
    for case_id, verdict in verdicts.items():
        if case_id not in mask_hashes and verdict.mask != NO_MASK:
            candidates = [key for key, value in mask_hashes.items() if value == verdict.mask]
            if len(candidates) == 1:
                case_id = candidates[0]
        matched[case_id] = verdict
    return matched


def read_verdicts(path: Path) -> dict[str, Verdict]:
    """Read a verdicts file by case ID. Raise `ZooError` for an unknown or conflicting verdict."""
    verdicts: dict[str, Verdict] = {}
    for line, row in read_csv(path, ("case", "verdict")):
        name = re.sub(r"[\s_-]+", " ", normalize("NFKC", row["verdict"]).casefold()).rstrip(".")
        if name and name not in VERDICTS:
            raise ZooError(
                f"Line {line} of {path} has the verdict {row['verdict']!r}. "
                f"Write one of: {', '.join(VERDICTS)}."
            )
        try:
            time = _normalize_time(row.get("time", ""))
        except ValueError, OverflowError:
            raise ZooError(
                f"Line {line} of {path} has the time {row['time']!r}. "
                "Write it as 2024-03-01T14:30:00Z, or leave it empty."
            ) from None
        verdict = Verdict(name, row.get("note", ""), row.get("mask", "").casefold(), time)
        if verdicts.setdefault(row["case"], verdict) != verdict:
            raise ZooError(f"Line {line} of {path} is a second verdict on {row['case']}. Keep one.")
    return verdicts


def _normalize_time(text: str) -> str:
    """Return an ISO 8601 time in UTC, as JavaScript writes it. A time without a zone is UTC."""
    if not text:
        return ""
    time = datetime.fromisoformat(text.upper())
    time = time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    return time.isoformat(timespec="milliseconds").replace("+00:00", "Z")
