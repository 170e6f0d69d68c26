"""The cases of an output directory whose last attempt failed."""

import json
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from zoo.outputs.privacy import get_source_entries
from zoo_core.cases import Case
from zoo_core.cases.locations import redact_paths, reveal_path
from zoo_core.errors import CaseError, ZooError
from zoo_core.files import atomic


class InputMismatchError(CaseError):
    """The output directory has a result with this case ID that was made from other scans."""


@dataclass(frozen=True)
class CaseFailure:
    """A case whose last attempt failed."""

    case: str
    error: str
    patient: str | None = None
    visit: str | None = None
    reference: str | None = None
    supersedes: bool = True  # False if the stored result of this ID is another study's
    paths_digest: str | None = None  # identifies the case if discovery changes its ID

    @classmethod
    def from_error(cls, case: Case, error: Exception) -> Self:
        """Describe the `error` that `case` raised, in one line and without private paths."""
        if isinstance(error, ZooError):
            message = error.message
        elif case.private_paths:
            # A library's message may quote any DICOM header value, such as the patient's name.
            message = f"{type(error).__name__}. `zoo --verbose ...` prints the details."
        else:
            message = f"{type(error).__name__}: {error}"
        reference = str(case.reference) if case.reference else None
        return cls(
            case.id,
            " ".join(redact_paths(message, case.private_paths).splitlines()),
            case.patient_id,
            case.visit,
            reference=redact_paths(reference, case.private_paths),
            supersedes=not isinstance(error, InputMismatchError),
            paths_digest=hash_paths(case),
        )

    @property
    def reference_path(self) -> Path | None:
        """The path of the reference mask, with any token resolved."""
        return reveal_path(self.reference) if self.reference else None


def hash_paths(case: Case) -> str | None:
    """Return a hash of the paths of the case's files, or None if it has no files."""
    if case.private_paths:  # The hash of a private path would confirm a guess at it.
        paths = redact_paths(sorted(get_source_entries(case).items()), case.private_paths)
    else:
        paths = sorted(map(str, case.get_files()))
    return uuid.uuid5(uuid.NAMESPACE_OID, ascii(paths)).hex if paths else None


@dataclass(frozen=True)
class FailureLog:
    """One JSON file in `directory` for each failure, so that concurrent runs do not conflict."""

    directory: Path
    list_path: Path  # the published list, which is read if a copy omitted the hidden `directory`

    def get_path(self, case_id: str) -> Path:
        """Return the file for `case_id`, which is hashed because it may be an invalid file name."""
        return self.directory / f"{uuid.uuid5(uuid.NAMESPACE_OID, ascii(case_id)).hex}.json"

    def read(self) -> list[CaseFailure]:
        """Return all failures, in no particular order."""
        paths = self.directory.glob("[!.]*.json") if self.directory.is_dir() else [self.list_path]
        failures = []
        for path in paths:
            with suppress(OSError, ValueError, TypeError):  # Another run may just have removed it.
                content = json.loads(path.read_bytes())
                entries = content if isinstance(content, list) else [content]
                failures += [CaseFailure(**entry) for entry in entries]
        return failures

    def write(self, case_id: str, failure: CaseFailure) -> None:
        """Store `failure`, replacing any earlier one of `case_id`."""
        with atomic(self.get_path(case_id)) as temporary_path:
            temporary_path.write_text(json.dumps(asdict(failure)))
