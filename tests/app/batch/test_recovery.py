"""A run that is killed, out of disk space or sharded gives the files of an uninterrupted run."""

import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from zoo.batch.runner import take_shard
from zoo_core.cases import Case

# Executed in the command's process. It injects a fault before the nth rename and each later one.
RENAME_FAULT = """
import errno, itertools, pathlib
renames, replace = itertools.count(), pathlib.Path.replace
def replace_with_fault(source, path):
    if next(renames) >= {}:
        {}
    return replace(source, path)
pathlib.Path.replace = replace_with_fault
"""
KILL = "os.kill(os.getpid(), signal.SIGKILL)"
NO_SPACE = "raise OSError(errno.ENOSPC, 'No space left on device')"
FILE_SIZE_LIMIT = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))"


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        *((RENAME_FAULT.format(count, KILL), -signal.SIGKILL) for count in (3, 7, 8, 9)),
        (RENAME_FAULT.format(9, NO_SPACE), 1),
        (FILE_SIZE_LIMIT, 1),
    ],
    ids=["kill-3", "kill-7", "kill-8", "kill-9", "full-disk", "size-limit"],
)
def test_interrupted_run_resumes(
    run_cli,
    spawn_process,
    incomplete_cohort,
    tmp_path,
    read_output_files,
    expected_output_files,
    fault,
    status,
):
    arguments = ("segment", incomplete_cohort, "-o", tmp_path / "out", "--uncertainty")
    process = spawn_process("stub_model", *arguments, STUB_MODEL_FAULT=fault)
    output = process.communicate()[0]
    assert process.returncode == status and "Traceback" not in output
    assert status < 0 or "Free some space" in output
    assert read_output_files(tmp_path / "out") != expected_output_files
    run_cli(*arguments)
    assert read_output_files(tmp_path / "out") == expected_output_files


@given(
    st.sets(st.text(max_size=3), max_size=20), st.integers(1, 7), st.integers(0, 1), st.randoms()
)
def test_shards_partition_the_cases_evenly(ids, count, first_index, random):
    cases = [Case(case_id) for case_id in sorted(ids)]
    shards = [
        take_shard(random.sample(cases, len(cases)), f"{index}/{count}")
        for index in range(first_index, first_index + count)
    ]
    assert sorted(case.id for shard in shards for case in shard) == sorted(ids)
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


def test_shards_share_one_output_directory(
    spawn_process, incomplete_cohort, tmp_path, read_output_files, expected_output_files
):
    arguments = (
        "stub_model",
        "segment",
        incomplete_cohort,
        "-o",
        tmp_path / "out",
        "--uncertainty",
        "--shard",
    )
    shards = [spawn_process(*arguments, f"{index}/3") for index in (1, 2, 3)]
    assert [shard.wait() for shard in shards] == [0, 1, 0]
    assert read_output_files(tmp_path / "out") == expected_output_files
