"""`zoo segment` and `zoo check` on one machine."""

import csv
import gc
import json
import shutil
import threading
import weakref

import nibabel as nib
import numpy as np
import pytest
from typer.testing import CliRunner

from zoo.batch.job import SegmentationJob
from zoo.batch.local_executor import run_locally
from zoo.cli import app
from zoo.datasets.discovery import find_cases
from zoo_core.errors import ZooError
from zoo_core.names import SEQUENCES


def read_volume_table(out):
    return list(csv.DictReader((out / "volumes.csv").read_text(encoding="utf-8-sig").splitlines()))


def make_file_options(directory):
    return [f"--{name}={directory / directory.name}_{name}.nii.gz" for name in SEQUENCES]


def test_failed_cases_do_not_stop_the_run(run_cli, cohort, tmp_path, read_failures):
    out = tmp_path / "out"
    (cohort / "p1/p1_t2.nii.gz").write_bytes(b"")
    (cohort / "p4/p4_flair.nii.gz").rename(tmp_path / "flair")
    run = run_cli("segment", cohort, "-o", out)
    assert run.exit_code == 1
    assert "4 segmented, 0 already done, 2 failed" in run.stdout and " left)" in run.stderr
    assert "is empty" in read_failures(out)["p1"] and "Missing flair" in read_failures(out)["p4"]
    done_ids = [row["case"] for row in read_volume_table(out) if row["status"] == "done"]
    assert done_ids == ["p0", "p2", "p3", "p5"]
    assert not (out / "p1.nii.gz").exists()
    labels = np.asarray(nib.load(out / "p2.nii.gz").dataobj)
    assert float(read_volume_table(out)[2]["wt_ml"]) == pytest.approx(
        np.count_nonzero(labels) / 1000
    )

    (tmp_path / "flair").rename(cohort / "p4/p4_flair.nii.gz")
    assert "1 segmented, 4 already done, 1 failed" in run_cli("segment", cohort, "-o", out).stdout
    assert list(read_failures(out)) == ["p1"]


def test_model_exception_fails_only_its_case(
    run_cli, stub_model, cohort, tmp_path, monkeypatch, read_failures
):
    segment_scan = stub_model.StubModel.segment_scan

    def crash_on_p5(model, scan, *arguments):
        if scan.case.id == "p5":
            raise ZeroDivisionError("division by zero")
        return segment_scan(model, scan, *arguments)

    monkeypatch.setattr(stub_model.StubModel, "segment_scan", crash_on_p5)
    assert run_cli("segment", cohort, "-o", tmp_path / "out").exit_code == 1
    assert read_failures(tmp_path / "out") == {"p5": "ZeroDivisionError: division by zero"}


def test_rerun_skips_only_identical_work(run_cli, cohort, tmp_path):
    out, case = tmp_path / "out", cohort / "p0"

    def is_segmented(*options):
        run = run_cli("segment", case, "-o", out, "--no-check-content", *options)
        return "1 segmented" in run.stdout

    assert is_segmented() and is_segmented("--check-content")
    assert not is_segmented("--check-content") and not is_segmented()
    for options in [
        ("--model", "other"),
        ("--seed", 0),
        ("--steps", 2),
        ("--plain",),
        ("--flips",),
        ("--set", "overlap=0.5"),
        ("--labels", "msd"),
        ("--device", "other"),
        ("--keep-specks",),
    ]:
        assert is_segmented(*options) and not is_segmented(*options) and is_segmented()
    for extra in ("--probabilities", "--uncertainty", "--picture"):
        assert is_segmented(extra) and not is_segmented(extra) and not is_segmented()
    assert is_segmented("--seed", 1) and is_segmented() and not list(out.glob("[!.]*/p0*"))
    assert len(list(out.glob("earlier/*/*/p0*"))) == 5

    (case / "p0_t1.nii.gz").touch()
    assert not is_segmented()
    image = nib.load(case / "p0_t1.nii.gz")
    nib.save(nib.Nifti1Image(image.dataobj[:] * 2, image.affine), case / "p0_t1.nii.gz")
    # One changed file makes it another study.
    assert not is_segmented() and is_segmented("--overwrite")
    (out / "p0.nii.gz").write_bytes((out / "p0.nii.gz").read_bytes()[:-20])
    assert is_segmented()


def test_failure_clears_earlier_volumes(run_cli, cohort, tmp_path):
    run_cli("segment", cohort / "p0", cohort / "p1", "-o", tmp_path / "out")
    (cohort / "p0/p0_t1.nii.gz").write_bytes(b"")
    run_cli("segment", cohort / "p0", "-o", tmp_path / "out")
    assert [bool(row["wt_ml"]) for row in read_volume_table(tmp_path / "out")] == [False, True]


def test_user_files_are_not_overwritten(run_cli, cohort, tmp_path, read_failures):
    out = tmp_path / "labels"
    out.mkdir()
    reference = shutil.copy(cohort / "p0/p0_seg.nii.gz", out / "p0.nii.gz")
    assert run_cli("segment", cohort / "p0", "-o", out).exit_code == 1
    assert reference.read_bytes() == (cohort / "p0/p0_seg.nii.gz").read_bytes()
    assert "not written by zoo" in read_failures(out)["p0"]
    (out / "volumes.csv").write_text("my,own\n")
    with pytest.raises(ZooError, match="not written by zoo"):
        run_cli("segment", cohort / "p1", "-o", out)


def test_output_directory_may_be_inside_the_input(run_cli, cohort):
    for out in (cohort / "out", cohort):
        run_cli("segment", cohort, "-o", out, "--probabilities", "--uncertainty")
        assert "6 already done, 0 failed" in run_cli("segment", cohort, "-o", out).stdout


def test_case_ids_are_escaped_or_rejected(run_cli, cohort, tmp_path, read_failures):
    files = ",".join(f"cohort/p0/p0_{name}.nii.gz" for name in SEQUENCES)
    rows = [f"{name},{files}" for name in ("=1+1", "007", "failures", "../up")]
    (tmp_path / "list.csv").write_text("\n".join(["id,t1,t1ce,t2,flair", *rows]))
    run_cli("segment", tmp_path / "list.csv", "-o", tmp_path / "out")
    assert [row["case"] for row in read_volume_table(tmp_path / "out") if row["wt_ml"]] == [
        "007",
        "'=1+1",
    ]
    assert set(read_failures(tmp_path / "out")) == {"failures", "../up"}


def test_label_convention_defaults_to_the_datasets(run_cli, cohort, tmp_path):
    directory = tmp_path / "BraTS-GLI-00001-000"
    directory.mkdir()
    for name in SEQUENCES:
        shutil.copy(cohort / f"p0/p0_{name}.nii.gz", directory / f"{directory.name}_{name}.nii.gz")
    for number, (arguments, et_label) in enumerate(
        [
            ([directory], 3),
            ([directory, "--labels", "brats2021"], 4),
            (make_file_options(cohort / "p0"), 4),
        ]
    ):
        assert run_cli("segment", *arguments, "-o", tmp_path / str(number)).exit_code == 0
        (mask,) = (tmp_path / str(number)).glob("*.nii.gz")
        assert nib.load(mask).get_fdata().max() == et_label


def test_invalid_arguments_raise_before_any_output(run_cli, cohort, tmp_path):
    for arguments, message in [
        ([], "No cases"),
        ([cohort, *make_file_options(cohort / "p0")], "either"),
        ([cohort, "--brain-mask", "a.nii"], "brain_mask column"),
        ([cohort, "--labels", "brats21"], "Did you mean"),
        ([cohort, "--labels", "tc=1+2,et=2"], "no label for the whole tumour"),
        ([cohort, "--shard", "3/2"], "I/N"),
        ([cohort, "--shard", "0/0"], "I/N"),
    ]:
        with pytest.raises(ZooError, match=message):
            run_cli("segment", *arguments, "-o", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with pytest.raises(ZooError, match="Cannot write"):
        run_cli("segment", cohort, "-o", cohort / "p0/p0_t1.nii.gz")


def test_io_overlaps_inference_with_bounded_memory(stub_model, cohort, tmp_path):
    barrier = threading.Barrier(3, timeout=20)
    live_scans, live_scan_counts = weakref.WeakSet(), []

    class Model(stub_model.StubModel):
        def load_scan(self, case, check_content, cached):
            if case.id == "p2":
                barrier.wait()
            live_scans.add(scan := super().load_scan(case))
            return scan

        def segment_scan(self, scan, *_):
            if scan.case.id == "p1":
                barrier.wait()
            live_scan_counts.append(len(live_scans))
            return super().segment_scan(scan)

    class SynchronizedJob(SegmentationJob):
        def write_result(self, result):
            if result.id == "p0":
                barrier.wait()
            super().write_result(result)

    gc.disable()  # Arrays must be freed by reference counting as soon as their case ends.
    try:
        outcomes = list(
            run_locally(Model(), find_cases([cohort]), SynchronizedJob(tmp_path / "out"))
        )
    finally:
        gc.enable()
    assert [outcome.failure for outcome in outcomes] == [None] * 6
    assert max(live_scan_counts) <= 3


def test_model_options_reach_a_real_network(phantom, tmp_path):
    from zoo_core.registry import installed
    from zoo_core.testing.random_checkpoint import untrained

    if "diffbts" not in {entry.spec.name for entry in installed().list_entries("recipe")}:
        pytest.skip("needs the DiffBTS plugin")
    untrained("diffbts").write(tmp_path / "toy")
    arguments = ["segment", phantom, "-o", tmp_path / "out", "-m", tmp_path / "toy", "--steps", 1]
    run = CliRunner().invoke(app, [*map(str, arguments), "--seed", "3"], catch_exceptions=False)
    record = json.loads((tmp_path / "out" / f"{phantom.name}.json").read_text())
    assert run.exit_code == 0 and "Using untrained" in run.stderr
    assert (record["seed"], record["options"]["steps"]) == (3, 1)


def test_check_command_reports_files_and_errors(run_cli, cohort):
    run = run_cli("check", cohort / "p0")
    assert run.exit_code == 0
    assert f"t1ce       {cohort}/p0/p0_t1ce.nii.gz" in run.stdout
    assert "brats2021 (dataset.json)" in run.stdout
    assert run_cli("check", cohort / "p0", "--labels", "brats2023").exit_code == 1

    (cohort / "p1/p1_t1.nii.gz").write_bytes(b"")
    for old, new in (("t2", "x"), ("flair", "t2"), ("x", "flair")):
        (cohort / f"p2/p2_{old}.nii.gz").rename(cohort / f"p2/p2_{new}.nii.gz")
    run = run_cli("check", cohort, "--json")
    reports = json.loads(run.stdout)["cases"]
    errors = {
        case_id: report["refused"] for case_id, report in reports.items() if report["refused"]
    }
    assert run.exit_code == 1 and list(errors) == ["p1", "p2"]
    assert "is empty" in errors["p1"] and "mixed up" in errors["p2"]
    (cohort / "p1/p1_t1.nii.gz").unlink()
    assert run_cli("check", cohort, "--no-check-content").exit_code == 0


def test_public_dataset_layouts_segment_and_score(run_cli, originals_directory, tmp_path):
    for name in ("brats2021", "brats2023", "nnunet_raw"):
        shutil.copytree(originals_directory / name, tmp_path / "in" / name)
    inputs, out = tmp_path / "in", tmp_path / "out"
    assert run_cli("segment", inputs, "-o", out).exit_code == 0
    conventions = {row["case"]: row["label_convention"] for row in read_volume_table(out)}
    assert list(conventions.values()) == ["brats2021"] * 3
    scores = json.loads(run_cli("evaluate", out, inputs, "--json").stdout)
    assert scores["cases"].keys() == conventions.keys()
