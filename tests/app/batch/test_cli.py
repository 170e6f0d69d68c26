"""The public functions' signatures, `zoo info`, and what a run prints."""

import inspect
import json

import pytest

import zoo
from zoo import cli
from zoo.batch.job import CaseOutcome
from zoo.batch.progress import ProgressLog
from zoo.outputs.result import Result
from zoo.outputs.store import OutputStore
from zoo.outputs.stored_result import StoredResult


@pytest.mark.parametrize("name", sorted(set(zoo.__all__) - {"ZooError"}))
def test_public_function_has_a_signature(name):
    assert inspect.signature(getattr(zoo, name)).return_annotation is not inspect.Signature.empty


def test_public_methods_have_signatures():
    from zoo.prediction.ensemble import Ensemble
    from zoo.prediction.model import NetworkModel

    for cls in (NetworkModel, Ensemble, Result, StoredResult):
        for name, method in inspect.getmembers(cls, inspect.isfunction):
            assert inspect.signature(method).parameters, f"{cls.__name__}.{name}"


def test_info_accepts_every_listed_name(run_cli):
    listing = json.loads(run_cli("list", "--json").stdout)
    sections = {title: rows for title, rows in listing.items() if isinstance(rows, list)}
    for title, rows in sections.items():
        for row in rows:
            output = run_cli("info", row["name"]).stdout
            kind = title.removesuffix("s")
            assert row["name"] in output and (kind == "model" or f": {kind}, from" in output)
    assert "  weights = " in run_cli("info", "weighted-mean").stdout
    with pytest.raises(zoo.ZooError, match="no-such-name"):
        run_cli("info", "no-such-name")


@pytest.mark.parametrize("verbose", [False, True])
def test_unexpected_error_prints_a_traceback_only_if_verbose(monkeypatch, capsys, verbose):
    monkeypatch.setattr("zoo.cli.list.installed", lambda: 1 / 0)
    monkeypatch.setattr("sys.argv", ["zoo", "--verbose", "list"] if verbose else ["zoo", "list"])
    monkeypatch.setattr("sys.excepthook", None)  # Typer replaces it, and monkeypatch restores it.
    with pytest.raises(SystemExit, match=r"ZeroDivisionError: division by zero.*--verbose"):
        cli.main()
    assert ("Traceback" in capsys.readouterr().err) == verbose
    cli.configure_logging(verbose=False)


def test_flair_only_cohort_prints_each_warning_once(
    run_cli, stub_model, cohort, tmp_path, monkeypatch
):
    monkeypatch.setattr(stub_model.StubModel, "accepts", [frozenset({"flair"})])
    for path in cohort.glob("*/*_t[12]*.nii.gz"):
        path.unlink()
    run = run_cli("segment", cohort, "-o", tmp_path / "out", "--no-check-content")
    warnings = zoo.open_result(tmp_path / "out", "p5").warnings
    assert len(warnings) > 1 and len(run.stderr.splitlines()) == 6 + len(warnings)
    for warning in warnings:
        assert f"Warning for 6 cases (p0, p1, p2, p3, p4, p5): {warning}\n" in run.stderr


def test_warnings_that_differ_in_paths_and_numbers_are_one_kind(tmp_path, caplog):
    warnings = {
        "a": "/in/a/t2.nii is 1.5 mm from t1.",
        "b": "/in/b/t2.nii is 12 mm from t1.",
        "c": "/in/c/t2.nii is 12 mm from t1ce.",
    }
    progress = ProgressLog(OutputStore(tmp_path), len(warnings))
    for case_id, warning in warnings.items():
        (tmp_path / f"{case_id}.nii.gz").touch()
        record = {"label_convention": "brats2021", "warnings": [warning]}
        (tmp_path / f"{case_id}.json").write_text(json.dumps(record))
        progress.log_outcome(CaseOutcome(case_id))
    caplog.clear()
    progress.log_warnings()
    assert caplog.messages == [
        f"Warning for 2 cases (a, b), first of 2 similar: {warnings['a']}",
        f"Warning for c: {warnings['c']}",
    ]
