"""A cohort on a Dask cluster on the loopback interface."""

import signal
import threading

import pytest
import torch

from zoo.batch.dask_executor import run_on_cluster
from zoo.batch.job import CaseOutcome, SegmentationJob
from zoo_core.cases import Case

distributed = pytest.importorskip("distributed")
dask = pytest.importorskip("dask")
LOOPBACK_OPTIONS = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_port": 0}


@pytest.fixture
def cluster():
    # With no allowed failures, Dask fails all of a dead worker's tasks: the hardest setting.
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        distributed.LocalCluster(n_workers=0, **LOOPBACK_OPTIONS) as local_cluster,
    ):
        yield local_cluster


@pytest.fixture
def start_workers(cluster, spawn_process):
    """Return a function that starts one worker, with no nanny, for each marker directory."""

    def start(*marker_directories):
        arguments = ("distributed.cli.dask_worker", cluster.scheduler_address, "--no-nanny")
        arguments += ("--nthreads", 1, "--memory-limit", "1GB")
        arguments += ("--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0")
        workers = [
            spawn_process(*arguments, STUB_MODEL_KILL_MARKERS=str(directory))
            for directory in marker_directories
        ]
        cluster.wait_for_workers(len(marker_directories), timeout=120)
        return workers

    return start


@pytest.fixture
def run_segment(cluster, spawn_process, incomplete_cohort):
    arguments = (
        "segment",
        incomplete_cohort,
        "--uncertainty",
        "--scheduler",
        cluster.scheduler_address,
        "-o",
    )
    return lambda out, **env: spawn_process("stub_model", *arguments, out, **env).communicate(
        timeout=120
    )[0]


def write_kill_marker(directory, case_id):
    directory.mkdir()
    (directory / case_id).touch()
    return directory


def test_run_survives_a_worker_death(
    start_workers, run_segment, tmp_path, read_output_files, expected_output_files
):
    markers = write_kill_marker(tmp_path / "markers", "p3")
    workers = start_workers(markers, markers)
    assert "5 segmented, 0 already done, 1 failed" in run_segment(tmp_path / "out")
    assert {worker.poll() for worker in workers} == {None, -signal.SIGKILL}
    assert read_output_files(tmp_path / "out") == expected_output_files
    assert "same models everywhere" in run_segment(tmp_path / "other", STUB_MODEL_WEIGHTS="newer")


def test_case_that_kills_workers_is_the_only_failure(
    start_workers, run_segment, tmp_path, read_failures
):
    workers = start_workers(*(write_kill_marker(tmp_path / name, "p0") for name in "abc"))
    assert "4 segmented, 0 already done, 2 failed" in run_segment(tmp_path / "out")
    assert "2 workers died" in read_failures(tmp_path / "out")["p0"]
    assert "has 1.0 GB" in read_failures(tmp_path / "out")["p0"]
    assert [worker.poll() for worker in workers].count(None) == 1


def test_worker_runs_one_case_at_a_time_with_all_threads(stub_model, tmp_path, monkeypatch):
    thread_states, original_thread_count = set(), torch.get_num_threads()

    def record_thread(job, model, case):
        thread_states.add((threading.get_ident(), torch.get_num_threads()))
        return CaseOutcome(case.id)

    monkeypatch.setattr(SegmentationJob, "run_case", record_thread)
    cases, load = [Case(name) for name in "abcdef"], stub_model.StubModel
    in_process = {"n_workers": 1, "threads_per_worker": 3, "processes": False, "protocol": "tcp"}
    try:
        with distributed.LocalCluster(**in_process, **LOOPBACK_OPTIONS) as cluster:
            address = cluster.scheduler_address
            outcomes = list(
                run_on_cluster(address, load, load().identity, cases, SegmentationJob(tmp_path))
            )
    finally:
        torch.set_num_threads(original_thread_count)
    assert sorted(outcome.case for outcome in outcomes) == list("abcdef")
    assert [threads for _, threads in thread_states] == [3]
