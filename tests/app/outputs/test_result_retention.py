"""Reruns, upgrades, growing cohorts and concurrent runs neither lose nor duplicate a result."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import zoo
from zoo.outputs.store import OutputStore
from zoo_core.names import PIPELINE_VERSION, SEQUENCES


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run_segment(stub_model, output_directory):
    def run(inputs, weights=None, device=None, model_options=(), **options):
        model = stub_model.StubModel(weights, device, **dict(model_options))
        return zoo.segment(inputs, output_directory, model=model, check_content=False, **options)

    return run


def read_result_files(directory, case_id="p0"):
    paths = [*directory.glob(f"{case_id}*"), *directory.glob(f"[!.]*/{case_id}*")]
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def copy_study(source, destination, sequences=SEQUENCES):
    destination.mkdir(parents=True, exist_ok=True)
    for name in [*sequences, "seg"]:
        shutil.copy(source / f"{source.name}_{name}.nii.gz", destination / f"{name}.nii.gz")
    shutil.copy(source / "dataset.json", destination)
    return destination


def list_case_ids(directory):
    return sorted(row["case"] for row in zoo.measure(directory).rows)


@pytest.mark.parametrize(
    "change",
    [{"weights": "b"}, {"device": "cuda"}, {"model_options": {"steps": 2}}, {"labels": "msd"}],
    ids=["model", "device", "option", "labels"],
)
def test_superseded_result_is_archived_with_all_parts(
    run_segment, cohort, output_directory, change
):
    run_segment(cohort / "p0", probabilities=True, uncertainty=True)
    expected = read_result_files(output_directory)
    assert "1 segmented" in str(run_segment(cohort / "p0", **change))
    archive = output_directory / "earlier/1"
    assert len(expected) == 6 and read_result_files(archive) == expected
    assert list(zoo.open_result(archive, "p0").probabilities) == ["wt", "tc", "et"]
    assert len(read_result_files(output_directory)) == 2


def test_overwrite_skips_the_archive(run_segment, cohort, output_directory):
    run_segment(cohort / "p0", uncertainty=True)
    assert "1 segmented" in str(run_segment(cohort / "p0", "b", overwrite=True))
    assert not (output_directory / "earlier").exists()


def test_requesting_another_map_keeps_existing_maps(run_segment, cohort, output_directory):
    run_segment(cohort / "p0", probabilities=True)
    run_segment(cohort / "p0", uncertainty=True)
    result = zoo.open_result(output_directory, "p0")
    assert len(result.probabilities) == 3 and result.uncertainty is not None
    assert not (output_directory / "earlier").exists()


def test_only_a_new_pipeline_version_redoes_a_case(
    run_segment, cohort, output_directory, monkeypatch
):
    run_segment(cohort / "p0", uncertainty=True)
    record_path = output_directory / "p0.json"
    record = json.loads(record_path.read_text()) | {"release": "0.1.0.0a1b2c3d"}
    del record["pipeline_version"]  # as in the records of release 0.1.0
    record_path.write_text(json.dumps(record))
    expected = read_result_files(output_directory)
    for version, summary in ((1, "1 already done"), (PIPELINE_VERSION + 1, "1 segmented")):
        assert read_result_files(output_directory) == expected
        for module in ("batch.job", "outputs.result"):
            monkeypatch.setattr(f"zoo.{module}.PIPELINE_VERSION", version)
        assert summary in str(run_segment(cohort / "p0"))
    assert read_result_files(output_directory / "earlier/1") == expected


def test_studies_that_share_one_file_are_distinct(run_segment, cohort, output_directory, tmp_path):
    study = copy_study(cohort / "p0", tmp_path / "P1")
    run_segment(study)
    expected = read_result_files(output_directory, "P1")
    copy_study(cohort / "p1", study, ("t1ce", "t2", "flair"))
    assert "other scans" in run_segment(study).failures[0]["error"]
    assert read_result_files(output_directory, "P1") == expected


def test_study_with_one_more_sequence_is_the_same(run_segment, cohort, output_directory):
    run_segment(cohort / "p0")
    record = zoo.open_result(output_directory, "p0").record
    subset = {name: record.inputs[name] for name in ("t1ce", "flair")}
    assert record.matches_inputs(subset, {}) and not record.matches_inputs(
        subset | {"t1": "other"}, {}
    )
    assert record.model_copy(update={"inputs": subset}).matches_inputs(record.inputs, {})


def test_study_keeps_its_id_when_the_cohort_changes(
    run_segment, cohort, output_directory, tmp_path
):
    root = tmp_path / "sites"
    copy_study(cohort / "p0", root / "north/P1")
    run_segment(root)
    expected_scores = zoo.evaluate(output_directory, root).cases["P1"]
    copy_study(cohort / "p1", root / "south/P1")
    assert "1 segmented, 1 already done, 0 failed" in str(run_segment(root))
    assert list_case_ids(output_directory) == ["P1", "south_P1"]
    scores = zoo.evaluate(output_directory, root)
    assert not scores.missing and scores.cases["north_P1"] == expected_scores
    rows = {row.id: row.scores for row in zoo.report(output_directory, root).rows}
    assert rows == {"P1": expected_scores, "south_P1": scores.cases["south_P1"]}

    root = root.rename(tmp_path / "moved")
    assert "1 already done, 0 failed" in str(run_segment(root / "south"))
    copy_study(cohort / "p2", root / "P1")  # Discovery gives it the first study's id.
    assert "1 segmented, 2 already done, 0 failed" in str(run_segment(root))
    assert "3 already done" in str(run_segment(root))
    assert list_case_ids(output_directory) == ["P1", "P1_2", "south_P1"]


def test_failed_study_has_one_row_when_its_id_changes(
    run_segment, cohort, output_directory, tmp_path
):
    copy_study(cohort / "p0", tmp_path / "sites/north/P1", ("t1", "flair"))
    assert run_segment(tmp_path / "sites").failures
    copy_study(cohort / "p1", tmp_path / "sites/south/P1")
    run_segment(tmp_path / "sites")
    assert list_case_ids(output_directory) == ["north_P1", "south_P1"]


def test_second_dicom_study_of_one_day(run_segment, output_directory, tmp_path, no_preparers):
    synthetic_dicom = pytest.importorskip("synthetic_dicom")
    from zoo_core.testing.phantom import make_phantom_images

    for seed, time in enumerate(("151500", "101500")):
        images = make_phantom_images(seed=seed, shape=(34, 40, 30))
        synthetic_dicom.write_study(tmp_path / "export" / str(seed), images, StudyTime=time)
        run = run_segment(tmp_path / "export")
        assert f"1 segmented, {seed} already done, 0 failed" in str(run)
    assert "1 already done" in str(run_segment(tmp_path / "export/0"))
    tables = zoo.measure(output_directory)
    assert [(row["case"], row["visit"]) for row in tables.rows] == [
        ("H4471_20210305", "2021-03-05T15:15:00"),
        ("H4471_20210305_101500", "2021-03-05T10:15:00"),
    ]
    assert len(tables.changes) == 1


@pytest.mark.parametrize("second_weights", ["a", "b"])
def test_concurrent_runs_report_no_false_failure(
    run_segment, cohort, output_directory, second_weights
):
    with ThreadPoolExecutor(2) as pool:
        futures = [
            pool.submit(run_segment, cohort, weights, uncertainty=True)
            for weights in ("a", second_weights)
        ]
    assert [future.result().failures for future in futures] == [[], []]
    assert (output_directory / "volumes.csv").read_text().count(",done,") == 6
    assert len(list(output_directory.glob("earlier/*/*.json"))) == 6 * (second_weights == "b")


def test_reader_waits_for_a_write_in_progress(run_segment, cohort, output_directory, monkeypatch):
    writing, resume, replace = threading.Event(), threading.Event(), Path.replace

    def pause_before_record(source, destination):
        if destination.name == "p0.json":
            writing.set()
            resume.wait(timeout=30)
        return replace(source, destination)

    monkeypatch.setattr(Path, "replace", pause_before_record)
    with ThreadPoolExecutor(2) as pool:
        pool.submit(run_segment, cohort / "p0")
        assert writing.wait(timeout=30)
        reader = pool.submit(OutputStore(output_directory).list_results_and_failures)
        with pytest.raises(TimeoutError):
            reader.result(timeout=0.2)
        resume.set()
    assert reader.result()[1] == []


def test_check_keeps_an_edited_manifest(cohort, tmp_path):
    manifest = tmp_path / "cases.csv"
    for case_id in ("p0", "p1"):
        zoo.check(cohort / case_id, csv=manifest, check_content=False)
    expected = manifest.read_bytes().replace(b"\np1,", b"\nrenamed,")
    manifest.write_bytes(expected)
    with pytest.raises(zoo.ZooError, match="modified since"):
        zoo.check(cohort / "p1", csv=manifest, check_content=False)
    assert manifest.read_bytes() == expected


def test_evaluate_keeps_its_manifest_and_an_edited_summary(
    run_segment, run_cli, cohort, output_directory, tmp_path
):
    manifest = tmp_path / "cases.csv"
    zoo.check(cohort / "p0", csv=manifest, check_content=False)
    run_segment(manifest)
    expected = manifest.read_bytes()
    with pytest.raises(zoo.ZooError, match="not written by zoo"):
        run_cli("evaluate", output_directory, manifest, "--csv", manifest)
    assert manifest.read_bytes() == expected

    scores = zoo.evaluate(output_directory, manifest)
    assert scores.to_csv(tmp_path / "scores.csv") == scores.to_csv(tmp_path / "scores.csv")
    (tmp_path / "scores-summary.csv").write_text("my notes")
    with pytest.raises(zoo.ZooError, match=r"scores-summary\.csv"):
        scores.to_csv(tmp_path / "scores.csv")
    assert (tmp_path / "scores-summary.csv").read_text() == "my notes"


def test_plot_archives_another_programs_file(stub_model, cohort, tmp_path):
    from zoo.datasets.discovery import resolve_single_case

    model, path = stub_model.StubModel(), tmp_path / "figure.png"
    path.write_bytes(b"annotated")
    model.segment_scan(model.load_scan(resolve_single_case(cohort / "p0"), False)).plot(path)
    assert (tmp_path / "earlier/1/figure.png").read_bytes() == b"annotated" != path.read_bytes()
