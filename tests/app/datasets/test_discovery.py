"""Case discovery, and its errors for invalid inputs."""

import gzip
import json
import pickle
import subprocess
import sys
from itertools import combinations

import pytest

from zoo.datasets.discovery import find_cases, resolve_single_case
from zoo.datasets.mask_discovery import find_masks
from zoo.preprocessing.scan import read_scan
from zoo_core.cases.case import MissingSequenceError
from zoo_core.names import SEQUENCES

DICOM = bytes(128) + b"DICM" + bytes(600)


def find_ids_and_errors(*inputs):
    return [(case.id, case.error) for case in find_cases(inputs)]


@pytest.mark.parametrize("name", ["T2_study", "my case [1] (ü 脑)", "007", "a.b"])
def test_unprefixed_files_take_case_id_from_directory(scan_factory, tmp_path, monkeypatch, name):
    files = scan_factory.write_case(tmp_path / name, "{}.nii", "T1 t1CE t2 Flair GT")
    files["t2"].rename(files["t2"].with_suffix(".NII"))
    monkeypatch.chdir(tmp_path / name)
    case = resolve_single_case(".")
    assert (case.id, case.reference, case.warnings) == (name, files["seg"], ())
    scan_factory.assert_matches_expected(read_scan(pickle.loads(pickle.dumps(case))))


def test_discovery_ignores_hidden_files_link_cycles_and_outputs(scan_factory, tmp_path):
    cohort = tmp_path / "cohort"
    (cohort / "p1").mkdir(parents=True)
    for name, blob in scan_factory.write_case(tmp_path / "store", "{}.nii.gz", "a b c d").items():
        blob.chmod(0o444)
        (cohort / f"p1/{name}.nii.gz").symlink_to(blob)
    for name in ("p1/._t1.nii.gz", ".DS_Store", "__MACOSX/p1/t1.nii", "p1/t1.json", "ages.csv"):
        (cohort / name).parent.mkdir(parents=True, exist_ok=True)
        (cohort / name).write_text("x")
    (cohort / "p1/loop").symlink_to(cohort)
    for out in (cohort / "out", cohort / "p1"):
        scan_factory.save(out / "old_t1.nii.gz", "seg")
        (out / "old_t1.json").write_text(json.dumps({"label_convention": "brats2021"}))
        scan_factory.save(out / "uncertainty/old_t1.nii.gz", "t1")
    (case,) = find_cases([cohort, cohort / "p1"])
    assert case.reference is None
    scan_factory.assert_matches_expected(read_scan(case))
    assert "No masks" in scan_factory.get_error_message(find_masks, cohort)


def test_missing_sequence_error_lists_found_files(scan_factory, tmp_path):
    scan_factory.write_case(tmp_path / "p1", "{}.nii", "t1 mystery t2 flair")
    case = resolve_single_case(tmp_path / "p1")
    with pytest.raises(MissingSequenceError, match=r"p1: Missing t1ce.*t2\.nii.*mystery\.nii"):
        read_scan(case)
    any_three = [frozenset(names) for names in combinations(SEQUENCES, 3)]
    assert list(read_scan(case, accepts=any_three).volumes) == ["t1", "t2", "flair"]


def test_identical_sequences_are_rejected(scan_factory, tmp_path):
    files = scan_factory.write_case(tmp_path)
    scan_factory.save(files["t1ce"], scan_factory.data["t1"].astype("float32"))
    assert "identical voxels" in scan_factory.get_error_message(
        read_scan, resolve_single_case(tmp_path), check_content=False
    )


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("notes.txt", b"x", "found notes.txt"),
        ("BraTS.tar.gz", b"x", "Unpack"),
    ],
)
def test_error_describes_directory_without_cases(scan_factory, tmp_path, name, content, cause):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(content)
    assert cause in scan_factory.get_error_message(lambda: read_scan(resolve_single_case(tmp_path)))


def test_invalid_inputs_are_rejected(scan_factory, tmp_path):
    (tmp_path / "a.zip").write_bytes(b"PK\3\4")
    assert "Unpack" in scan_factory.get_error_message(find_cases, [tmp_path / "a.zip"])
    assert "does not exist" in scan_factory.get_error_message(find_cases, [tmp_path / "typo"])
    assert "--t1ce" in scan_factory.get_error_message(
        find_cases, [scan_factory.save(tmp_path / "t1.nii", "t1")]
    )
    assert "nibabel image" in scan_factory.get_error_message(
        resolve_single_case, **scan_factory.data
    )
    assert "nibabel image" in scan_factory.get_error_message(
        resolve_single_case, scan_factory.data["t1"]
    )
    assert "not both" in scan_factory.get_error_message(resolve_single_case, tmp_path, t1="t1.nii")


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: data[:-4], "truncated"),
        (lambda data: gzip.decompress(data)[:-9], "truncated"),
        (lambda data: data[:-8] + bytes(4) + data[-4:], "corrupt"),
        (lambda data: b"<html>" * 200, "not a NIfTI"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: DICOM, "dcm2niix"),
        (lambda data: b"PK\3\4" + data, "zip archive"),
    ],
)
def test_corrupt_file_error_names_cause(scan_factory, tmp_path, corrupt, cause):
    path = scan_factory.write_case(tmp_path / "p1")["t2"]
    path.write_bytes(corrupt(path.read_bytes()))
    message = scan_factory.get_error_message(read_scan, resolve_single_case(path.parent))
    assert message.startswith(f"p1: {path}") and cause in message


def test_broken_link_is_reported(scan_factory, tmp_path):
    path = scan_factory.write_case(tmp_path)["t2"]
    path.unlink()
    path.symlink_to("gone")
    assert "broken link" in scan_factory.get_error_message(read_scan, resolve_single_case(tmp_path))


def test_explicit_paths_identify_dataset_and_warn_on_name_mismatch(scan_factory, tmp_path):
    files = scan_factory.write_case(tmp_path, "BraTS-GLI-00001-000-{}.nii", "t1n t1c t2w t2f")
    case = resolve_single_case(**files)
    assert (case.id, case.convention, case.warnings) == ("BraTS-GLI-00001-000", "brats2023", ())
    assert "named like" in resolve_single_case(**files | {"t2": files["flair"]}).warnings[0]
    other_patient_file = tmp_path / "BraTS-GLI-00002-000-t2w.nii"
    assert "one patient's files" in resolve_single_case(**files | {"t2": other_patient_file}).error


def test_flat_mask_directory_uses_file_stems_as_ids(scan_factory, tmp_path):
    ids = ["BraTS2021_00001", "case_0000", "case_0001", "p.1", "scan"]
    for case_id in ids:
        scan_factory.save(tmp_path / f"{case_id}.nii.gz", scan_factory.labels.astype("int16"))
    assert [(c.id, c.convention) for c in find_masks(tmp_path)] == [(i, None) for i in ids]


def test_discovery_imports_neither_torch_nor_scipy_ndimage():
    modules = "zoo.datasets.discovery, zoo.datasets.label_conventions, zoo.datasets.mask_discovery"
    code = f"import sys, {modules}; assert not {{'torch', 'scipy.ndimage'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
