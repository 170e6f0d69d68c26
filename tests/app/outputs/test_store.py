"""An output directory loses no file, and its tables agree with its masks."""

import csv
import json
import shutil
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import zoo
from zoo.datasets.discovery import resolve_single_case
from zoo.outputs.record import ResultRecord
from zoo.outputs.store import OutputStore
from zoo_core.images.sources import hash_file
from zoo_core.names import PIPELINE_VERSION, SEQUENCES
from zoo_core.testing.phantom import make_phantom_images


def read_volume_table(out):
    return list(csv.DictReader((out / "volumes.csv").read_text(encoding="utf-8-sig").splitlines()))


def compute_volume_ml(mask):
    image = nib.load(mask)
    return np.count_nonzero(image.dataobj) * abs(np.linalg.det(image.affine)) / 1000


def erase_upper_half(labels, affine):
    return labels * (np.arange(30) < 15), affine


def edit_mask(mask, change=erase_upper_half):
    image = nib.load(mask)
    labels, affine = change(np.asarray(image.dataobj), image.affine.copy())
    edited = nib.Nifti1Image(labels, affine, image.header, dtype=np.float32)
    edited.set_qform(affine)
    nib.save(edited, mask)
    return mask.read_bytes()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run_segment(stub_model, out):
    def run(inputs, weights=None, device=None, **options):
        model = stub_model.StubModel(weights, device)
        return zoo.segment(inputs, out, model=model, check_content=False, **options)

    return run


def test_result_of_other_scans_is_replaced_only_with_overwrite(run_segment, cohort, out, tmp_path):
    def copy_as_scratch(patient):
        (tmp_path / "scratch7").mkdir(exist_ok=True)
        for name in SEQUENCES:
            shutil.copy(
                cohort / f"{patient}/{patient}_{name}.nii.gz", tmp_path / f"scratch7/{name}.nii.gz"
            )
        return tmp_path / "scratch7"

    (first,) = run_segment(copy_as_scratch("p0")).rows
    second = run_segment(copy_as_scratch("p1"))
    assert "other scans" in second.failures[0]["error"]
    assert [row["status"] for row in second.rows] == ["failed"]
    assert zoo.open_result(out, "scratch7").volumes_ml["wt"] == first["wt_ml"]
    (overwritten,) = run_segment(copy_as_scratch("p1"), overwrite=True).rows
    assert overwritten["wt_ml"] != first["wt_ml"] and len(read_volume_table(out)) == 1


def test_cases_in_memory_do_not_replace_one_another(stub_model, out):
    def make_result(seed):
        images, model = make_phantom_images(seed=seed, shape=(34, 40, 30)), stub_model.StubModel()
        return model.segment_scan(
            model.load_scan(
                resolve_single_case(**{name: images[name] for name in SEQUENCES}), False
            )
        )

    before = make_result(0).save(out).read_bytes()
    with pytest.raises(zoo.ZooError, match=r"other scans.*id="):
        make_result(1).save(out)
    assert make_result(0).save(out).read_bytes() == before


@pytest.mark.parametrize(
    ("change", "status"),
    [
        (lambda labels, affine: (np.stack([labels == 2, labels == 4], -1) * 1, affine), "failed"),
        (lambda labels, affine: (np.where(labels == 4, 1.5, labels), affine), "failed"),
        (lambda labels, affine: (labels, affine @ np.diag([2, 1, 1, 1])), "edited"),
        (erase_upper_half, "edited"),
    ],
    ids=["layers", "fraction", "affine", "voxels"],
)
def test_edited_mask_is_kept_and_remeasured(run_segment, cohort, out, change, status):
    (before,) = run_segment(cohort / "p0").rows
    corrected = edit_mask(out / "p0.nii.gz", change)
    for options in ({}, {"weights": "newer"}, {"overwrite": True}):
        (row,) = run_segment(cohort / "p0", **options).rows
        assert (out / "p0.nii.gz").read_bytes() == corrected and row["status"] == status
    if status == "edited":
        expected_ml = pytest.approx(compute_volume_ml(out / "p0.nii.gz"))
        assert (
            before["wt_ml"]
            != expected_ml
            == row["wt_ml"]
            == float(read_volume_table(out)[0]["wt_ml"])
        )
        assert zoo.open_result(out, "p0").volumes_ml["wt"] == expected_ml
        assert zoo.report(out).rows[0].volumes_ml["wt"] == expected_ml


def test_another_tools_files_are_kept(run_segment, cohort, out):
    user_files = [out / "probabilities/p0_wt.nii.gz", out / "pictures/p0.png"]
    for path in user_files:
        path.parent.mkdir(parents=True)
        path.write_bytes(b"foreign")
    assert (
        not run_segment(cohort / "p0").failures and not run_segment(cohort / "p0", "newer").failures
    )
    assert not zoo.open_result(out, "p0").probabilities
    assert (
        "not written by zoo" in run_segment(cohort / "p0", probabilities=True).failures[0]["error"]
    )
    assert {path.read_bytes() for path in user_files} == {b"foreign"}


def test_edited_table_is_archived(run_segment, cohort, out):
    run_segment(cohort / "p0")
    annotated = (out / "volumes.csv").read_bytes() + b"my remark\n"
    (out / "volumes.csv").write_bytes(annotated)
    run_segment(cohort / "p1")
    run_segment(cohort / "p2")
    assert [path.read_bytes() for path in out.glob("earlier/*/*")] == [annotated]


def test_superseded_result_is_scored_as_missing(run_segment, cohort, out):
    run_segment([cohort / "p0", cohort / "p1", cohort / "p2"])
    run_segment(cohort / "p2", "newer")
    (cohort / "p0/p0_t2.nii.gz").write_bytes(b"")
    run_segment(cohort / "p0")
    for name in ("p3", "p4", "p5"):
        shutil.rmtree(cohort / name)
    scores = zoo.evaluate(out, cohort)
    assert scores.missing == ["p0"] and scores.cases["p0"]["wt"]["dice"] == 0
    assert "several models" in str(scores)
    assert {row.id: row.scores for row in zoo.report(out).rows} == scores.cases
    with pytest.raises(zoo.ZooError, match="since it failed"):
        zoo.open_result(out, "p0")


def test_another_device_or_pipeline_version_is_redone(run_segment, cohort, out, monkeypatch):
    assert "1 segmented" in str(run_segment(cohort / "p0"))
    assert "1 already done" in str(run_segment(cohort / "p0"))
    assert "1 segmented" in str(run_segment(cohort / "p0", device="cuda"))
    record = json.loads((out / "p0.json").read_text())
    assert (record["device"], record["precision"]) == ("cuda", "fp32") and "hub_commit" in record
    monkeypatch.setattr("zoo.batch.job.PIPELINE_VERSION", PIPELINE_VERSION + 1)
    assert "1 segmented" in str(run_segment(cohort / "p0", device="cuda"))


def test_resume_updates_the_paths_of_moved_scans(run_segment, cohort, out):
    run_segment(cohort / "p0")
    moved = cohort.rename(cohort.with_name("moved"))
    assert "1 already done" in str(run_segment(moved / "p0"))
    assert zoo.open_result(out, "p0").case.sequences["t2"] == moved / "p0/p0_t2.nii.gz"


def test_output_directory_has_one_convention(run_segment, stub_model, cohort, out, tmp_path):
    def copy_with_dataset_name(patient, name):
        (tmp_path / name).mkdir()
        for sequence in SEQUENCES:
            file = cohort / f"{patient}/{patient}_{sequence}.nii.gz"
            shutil.copy(file, tmp_path / name / f"{name}_{sequence}.nii.gz")
        return tmp_path / name

    def list_et_labels():
        return {int(nib.load(mask).get_fdata().max()) for mask in out.glob("*.nii.gz")}

    new, old = (
        copy_with_dataset_name("p0", "BraTS-GLI-00001-000"),
        copy_with_dataset_name("p1", "BraTS2021_00002"),
    )
    run_segment(new)
    run_segment(old)
    model = stub_model.StubModel()
    model.segment_scan(model.load_scan(resolve_single_case(cohort / "p2"), False)).save(out)
    assert list_et_labels() == {3}
    with pytest.raises(zoo.ZooError, match="one convention"):
        run_segment(old, labels="msd")
    run_segment([new, old, cohort / "p2"])
    assert list_et_labels() == {4}


def test_newer_record_version_raises(run_segment, cohort, out):
    run_segment(cohort / "p0")
    (out / "p0.json").write_text(json.dumps({"record_version": 99, "label_convention": "msd"}))
    with pytest.raises(zoo.ZooError, match="later release"):
        zoo.open_result(out, "p0")


class SimulatedKill(BaseException):
    pass


@contextmanager
def kill_after_file_operations(operation_count):
    """Abort the block at the first rename or unlink after `operation_count` of them."""
    call_numbers = count()

    def wrap_operation(operation):
        def call_or_raise(*arguments, **keywords):
            if next(call_numbers) >= operation_count:
                raise SimulatedKill
            return operation(*arguments, **keywords)

        return call_or_raise

    with pytest.MonkeyPatch.context() as patch, suppress(SimulatedKill):
        patch.setattr(Path, "replace", wrap_operation(Path.replace))
        patch.setattr(Path, "unlink", wrap_operation(Path.unlink))
        yield


CASE = st.sampled_from(["p0", "p1"])
# The model, its number of steps, and the pipeline version.
CONFIGURATION = st.tuples(st.sampled_from(["a", "b"]), st.integers(1, 2), st.integers(1, 2))
DEFAULT_CONFIGURATION = ("a", 1, 1)
STEP = st.one_of(
    st.tuples(st.just("segment"), CASE, CONFIGURATION, st.booleans()),
    st.tuples(st.just("kill"), CASE, CONFIGURATION, st.integers(0, 16)),
    st.tuples(
        st.sampled_from(["edit", "fail", "foreign-file", "other-scans"]),
        CASE,
        st.just(DEFAULT_CONFIGURATION),
        st.just(0),
    ),
)


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(steps=st.lists(STEP, min_size=3, max_size=7))
def test_no_history_loses_a_file_or_misreports_a_volume(
    stub_model, cohort_template, tmp_path_factory, steps
):
    out, user_files, inputs_by_case = tmp_path_factory.mktemp("history"), {}, {}
    release_numbers, completed_results = count(), []

    def run(case, configuration, maps=False, scans=None, missing_sequence=None):
        files = {
            name: cohort_template / f"{scans or case}/{scans or case}_{name}.nii.gz"
            for name in SEQUENCES
        }
        manifest = tmp_path_factory.mktemp("list") / "cases.csv"
        cells = ["" if name == missing_sequence else str(file) for name, file in files.items()]
        manifest.write_text(f"id,{','.join(SEQUENCES)}\n{case},{','.join(cells)}\n")
        weights, step_count, pipeline_version = configuration
        model, release = (
            stub_model.StubModel(weights, steps=step_count),
            f"0.{next(release_numbers)}",
        )
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("zoo.outputs.result.get_release", lambda: release)
            for module in ("batch.job", "outputs.result"):
                patch.setattr(f"zoo.{module}.PIPELINE_VERSION", pipeline_version)
            return zoo.segment(manifest, out, model=model, check_content=False, uncertainty=maps)

    def describe_result(directory, case):
        """The configuration and the intact parts of a result, even one with a pending write."""
        record = ResultRecord.read(directory / f"{case}.json")
        if record is None:
            return None, set()
        paths = OutputStore(directory).get_part_paths(case)
        parts = {
            (part, checksum)
            for part, checksum in record.files.items()
            if paths[part].exists() and hash_file(paths[part]) == checksum
        }
        return (record.model, record.options["steps"], record.pipeline_version), parts

    for action, case, configuration, extra in [
        *steps,
        ("segment", "p0", DEFAULT_CONFIGURATION, False),
    ]:
        mask, foreign_path = out / f"{case}.nii.gz", out / f"uncertainty/{case}.nii.gz"
        if action == "edit" and mask.exists():
            user_files[mask] = edit_mask(mask)
        elif action == "foreign-file":
            foreign_path.parent.mkdir(exist_ok=True)
            foreign_path.write_bytes(user_files.setdefault(foreign_path, b"another tool's"))
        elif action == "kill":
            with kill_after_file_operations(extra):
                run(case, configuration, maps=True)
        elif action != "edit":
            scans = "p5" if action == "other-scans" else None
            arguments = (
                case,
                configuration,
                bool(extra),
                scans,
                "t2" if action == "fail" else None,
            )
            if not run(*arguments).failures:
                assert "1 already done" in str(run(*arguments))  # under the next release
                completed_results.append((case, *describe_result(out, case)))

        if action in ("edit", "foreign-file"):  # The user has replaced a file of the result.
            current_configuration, _ = describe_result(out, case)
            completed_results = [
                entry for entry in completed_results if entry[:2] != (case, current_configuration)
            ]
        for case_id, expected_configuration, expected_parts in completed_results:
            stored = [
                describe_result(directory, case_id)
                for directory in (out, *out.glob("earlier/[0-9]*"))
            ]
            assert any(
                found == expected_configuration and parts >= expected_parts
                for found, parts in stored
            )

        assert {path: path.read_bytes() for path in user_files} == user_files
        for row in zoo.measure(out).rows if any(out.glob("p?.json")) else ():
            if row["status"] != "failed":
                assert row["wt_ml"] == pytest.approx(
                    compute_volume_ml(out / f"{row['case']}.nii.gz")
                )
                scans = zoo.open_result(out, row["case"]).record.inputs
                assert inputs_by_case.setdefault(row["case"], scans) == scans
