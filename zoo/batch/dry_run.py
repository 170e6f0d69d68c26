"""`zoo.check`: a dry run that reads cases and reports their files and errors."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from zoo.datasets.inputs import InputPaths, index_inputs
from zoo.datasets.label_conventions import assign_case_conventions
from zoo.datasets.manifest import write_manifest
from zoo.overwriting import check_replaceable, write_if_replaceable
from zoo.preprocessing.reference_masks import read_reference
from zoo.preprocessing.scan import read_scan
from zoo_core.cases.case import Case
from zoo_core.checkpoints.installed_models import read_installed_configs
from zoo_core.errors import CaseError, ZooError
from zoo_core.images.geometry import describe_grid
from zoo_core.images.labels import DEFAULT_CONVENTION
from zoo_core.names import SEQUENCES

_MANIFEST_KIND = "a list of cases"
_REFERENCE_ERROR_HINT = "The scan can be segmented, but not scored or trained on."


@dataclass(frozen=True)
class CaseReport:
    """The files, preprocessing steps, warnings and error of one case."""

    case: Case
    grid: str | None = None  # a description of the output grid
    steps: list[str] = field(default_factory=list)  # such as "brain extraction"
    warnings: list[str] = field(default_factory=list)
    refused: str | None = None  # the error message, if the case is unusable

    def to_dict(self) -> dict[str, Any]:
        """Return the report as JSON."""
        case = self.case
        return {
            "patient": case.patient_id,
            "visit": case.visit,
            "sequences": {name: str(source) for name, source in case.sequences.items()},
            "brain_mask": None if case.brain_mask is None else str(case.brain_mask),
            "reference": None if case.reference is None else str(case.reference),
            "label_convention": case.convention,
            "grid": self.grid,
            "steps": self.steps,
            "warnings": self.warnings,
            "refused": self.refused,
        }

    def __str__(self) -> str:
        case = self.case
        labels = f"{case.convention} ({case.convention_source})"
        if case.convention is None:
            labels = f"not recognised; masks will be written as {DEFAULT_CONVENTION}"
        rows = [
            ("patient", case.patient_id),
            ("visit", case.visit),
            *((name, _format_source(case.sequences.get(name))) for name in SEQUENCES),
            ("brain mask", _format_source(case.brain_mask)),
            ("reference", case.reference),
            ("labels", labels if case.sequences else None),
            ("grid", self.grid),
            ("needs", ", ".join(self.steps)),
            *(("warning", warning) for warning in self.warnings),
            ("REFUSED", self.refused),
        ]
        return "\n".join([case.id, *(f"  {name:<11}{text}" for name, text in rows if text)])


@dataclass(frozen=True, repr=False)
class CheckResult:
    """What `check` returns."""

    findings: list[CaseReport]
    passed_over: list[dict[str, str]]  # the skipped files, each with the keys "image" and "reason"

    @property
    def rows(self) -> list[dict[str, Any]]:
        """One row for each case, with a column for each sequence."""
        rows = []
        for report in self.findings:
            row: dict[str, Any] = {"case": report.case.id} | report.to_dict()
            sequences = row.pop("sequences")
            rows.append(row | {name: sequences.get(name) for name in SEQUENCES})
        return rows

    @property
    def failures(self) -> list[dict[str, str]]:
        """The "case" and "error" of each unusable case."""
        return [
            {"case": report.case.id, "error": report.refused}
            for report in self.findings
            if report.refused
        ]

    @property
    def summary(self) -> str:
        """The skipped files, and the number of usable cases."""
        lines = ["Skipped files"] if self.passed_over else []
        lines += [f"  {entry['image']}: {entry['reason']}" for entry in self.passed_over]
        case_count, failure_count = len(self.findings), len(self.failures)
        lines.append(
            f"{case_count - failure_count} of {case_count} usable, {failure_count} refused."
        )
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        """Return all reports and skipped files as JSON."""
        cases = {report.case.id: report.to_dict() for report in self.findings}
        return {"cases": cases, "passed_over": self.passed_over}

    def __repr__(self) -> str:
        return "\n".join([*map(str, self.findings), self.summary])


def check(
    inputs: InputPaths = None,
    *,
    t1: Any = None,
    t1ce: Any = None,
    t2: Any = None,
    flair: Any = None,
    brain_mask: Any = None,
    order: str | None = None,
    labels: str | None = None,
    check_content: bool = True,
    csv: str | Path | None = None,
    on_case: Callable[[CaseReport], object] | None = None,
) -> CheckResult:
    """Read cases as `segment` would, without running a tumour model.

    Args:
        inputs: Case directories, cohort directories or CSV manifests.
        t1: With `t1ce`, `t2`, `flair` and `brain_mask`, one case's files instead of `inputs`.
        order: The channel order of 4D or numbered files, such as "flair,t1,t1ce,t2".
        labels: The label convention of the reference masks.
        check_content: Check from the voxels that each file is the sequence that it is named as.
        csv: A path to write the cases to, as a manifest that `segment` reads.
        on_case: Called with each case's report as soon as it is ready.

    Returns:
        The cases as `rows`, the unusable ones as `failures`, and skipped files as `passed_over`.

    Raises:
        ZooError: If no case is found, or `csv` is a file that zoo may not replace.
    """
    inputs = [inputs] if isinstance(inputs, str | Path) else list(inputs or ())
    files = dict(zip(SEQUENCES, (t1, t1ce, t2, flair), strict=True))
    index = index_inputs(inputs, files, brain_mask, order)
    manifest_path = Path(csv).expanduser() if csv else None
    if manifest_path:
        _check_manifest_path(manifest_path, inputs)
    subsets = {frozenset(names) for config in read_installed_configs() for names in config.accepts}
    accepts = sorted({frozenset(SEQUENCES), *subsets}, key=sorted)
    reports = []
    for case, label_error in _assign_conventions(index.cases, labels):
        reports.append(_inspect_case(case, label_error, accepts, check_content))
        if on_case:
            on_case(reports[-1])
    index = replace(index, cases=[report.case for report in reports])
    if manifest_path:
        write_if_replaceable(
            manifest_path, partial(write_manifest, cases=index.cases), _MANIFEST_KIND
        )
    skipped = [{"image": image, "reason": reason} for image, reason in index.list_skipped_files()]
    return CheckResult(reports, skipped)


def _check_manifest_path(path: Path, inputs: Sequence[str | Path]) -> None:
    if path.suffix.lower() != ".csv":
        raise ZooError(f"{path} does not end in .csv. Give --csv a name such as cases.csv.")
    if path.exists() and any(path.samefile(Path(given).expanduser()) for given in inputs):
        raise ZooError(f"{path} is one of the inputs. Give --csv another name.")
    check_replaceable(path, _MANIFEST_KIND)


def _assign_conventions(cases: Sequence[Case], stated: str | None) -> list[tuple[Case, str | None]]:
    """Return each case with its label convention, and the error if `stated` contradicts it."""
    groups: dict[Any, list[Case]] = defaultdict(list)
    for case in cases:
        groups[case.dataset, case.convention, case.convention_source].append(case)
    assigned: dict[str, tuple[Case, str | None]] = {}
    for group in groups.values():
        try:
            assigned |= {case.id: (case, None) for case in assign_case_conventions(group, stated)}
        except CaseError as error:
            # An unknown convention does not prevent segmenting, but a contradicted one is an error.
            message = error.message if stated else None
            for case in group:
                if case.reference:
                    assigned[case.id] = replace(case, convention=None), message
    # A case without a reference does not take the convention inferred from other cases' masks.
    return [
        assigned.get(case.id, (case, None)) if stated or case.reference else (case, None)
        for case in cases
    ]


def _inspect_case(
    case: Case,
    reference_error: str | None,
    accepts: Collection[frozenset[str]],
    check_content: bool,
) -> CaseReport:
    """Read a case as `segment` would, and its reference as `train` and `evaluate` would."""
    try:
        scan = read_scan(case, accepts=accepts, check_content=check_content)
    except CaseError as error:
        return CaseReport(case, warnings=list(case.warnings), refused=error.message)
    if isinstance(case.brain_mask, Path) and not scan.case.brain_mask:
        skipped_files = {**case.skipped_files, case.brain_mask: "the scans are stripped already"}
        case = replace(case, brain_mask=None, skipped_files=skipped_files)
    warnings = list(scan.warnings)
    if case.reference and case.convention:
        try:
            read_reference(case, scan)
        except CaseError as error:
            reference_error = error.message
    elif case.reference and not reference_error:
        warnings.append("To train or score on this reference, state its labels.")
    message = f"{reference_error} {_REFERENCE_ERROR_HINT}" if reference_error else None
    return CaseReport(case, describe_grid(scan.geometry), list(scan.steps), warnings, message)


def _format_source(source: object) -> str | None:
    if source is None:
        return None
    label = getattr(source, "label", None)
    return f"{source} ({label})" if label else str(source)
