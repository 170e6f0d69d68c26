"""CSV manifests."""

from dataclasses import replace

import numpy as np
import pytest

from zoo.datasets.discovery import find_cases
from zoo.datasets.manifest import write_manifest
from zoo.datasets.mask_discovery import find_masks
from zoo.preprocessing.scan import read_scan
from zoo_core.names import SEQUENCES


def find_ids_and_errors(*inputs):
    return [(case.id, case.error) for case in find_cases(inputs)]


@pytest.mark.parametrize(
    "text",
    [
        "id,t1,t1ce,t2,flair\n007,s/a.nii,s/b.nii,s/c.nii,s/d.nii",
        "\ufeffCase ID;FLAIR;T2;T1c;T1\r\n007;s\\d.nii;s\\c.nii;s\\b.nii;s\\a.nii\r\n;;;;\r\n",
        "Our cohort\n\nid\tt1_path\tT1 Gd\tt2w\tT2 FLAIR\tt1_date\n"
        "007\ts/a.nii\ts/b.nii\ts/c.nii\ts/d.nii\t2020\n",
        'subject, t1, t1ce, t2, flair\n"007", "s/a.nii", s/b.nii , s/c.nii, s/d.nii,\n',
    ],
)
def test_manifest_dialects_give_same_case(scan_factory, tmp_path, text):
    scan_factory.write_case(tmp_path / "s", "{}.nii", "a b c d")
    (tmp_path / "list.csv").write_bytes(text.encode())
    (case,) = find_cases([tmp_path / "list.csv"])
    assert case.id == "007"
    scan_factory.assert_matches_expected(read_scan(case))


def test_relative_paths_fall_back_to_working_directory(scan_factory, tmp_path, monkeypatch):
    scan_factory.write_case(tmp_path / "p1")
    (tmp_path / "lists").mkdir()
    row = ",".join(f"p1/{name}.nii.gz" for name in SEQUENCES)
    (tmp_path / "lists/a.csv").write_text(f"t1,t1ce,t2,flair\n{row}\n")
    monkeypatch.chdir(tmp_path)
    (case,) = find_cases(["lists/a.csv"])
    assert case.id == "p1"
    scan_factory.assert_matches_expected(read_scan(case))


def test_invalid_rows_and_headers_are_reported(scan_factory, tmp_path):
    path = tmp_path / "list.csv"
    path.write_text("id,t1,t1ce,t2,flair\n../up,a,b,c,d\nwide,a,b,c,d,e\nnone,,,,\nfine,a,b,c,d\n")
    errors = [error and error[:6] for _, error in find_ids_and_errors(path)]
    assert errors == ["Line 2", "Line 3", "Line 4", None]
    for content, cause in [
        (b"a.nii,b.nii,c.nii,d.nii", "headings"),
        (b"t1,T1w,t2,flair\na,b,c,d", "two columns for t1"),
        (b"t1,t1ce,t2,flair\n", "No cases"),
        ("t1,t2\né,b".encode("cp1252"), "UTF-8"),
    ]:
        path.write_bytes(content)
        assert cause in scan_factory.get_error_message(find_cases, [path])


@pytest.mark.parametrize(
    ("headings", "cells", "expected"),
    [
        ("", "", ("Ann_baseline", "Ann", "baseline")),
        ("id,", "7,", ("7", "7", None)),
        ("patient,", "7,", ("7", "7", "baseline")),
        ("Patient ID,Visit,", "7,2,", ("7_2", "7", "2")),
        ("id,subject,session,", "x,7,2,", ("x", "7", "2")),
        ("patient name,patient,", "Ann,7,", ("7", "7", "baseline")),
    ],
)
def test_manifest_identifiers_replace_directory_names(make_empty_images, headings, cells, expected):
    path = make_empty_images("Ann/baseline/flair") / "list.csv"
    path.write_text(f"{headings}flair\n{cells}Ann/baseline/flair.nii.gz")
    (case,) = find_cases(path)
    assert (case.id, case.patient_id, case.visit, case.error) == (*expected, None)
    assert list(case.sequences) == ["flair"]


def test_duplicate_manifest_id_is_an_error(make_empty_images):
    path = make_empty_images("{}/flair a b") / "list.csv"
    path.write_text("id,flair\nx,a/flair.nii.gz\nX,b/flair.nii.gz\n")
    assert "2 cases have this id" in find_ids_and_errors(path)[0][1]


def test_manifest_round_trips(scan_factory, make_empty_images):
    root = make_empty_images(
        "in/{} -p,1/flair P2/baseline/t2 P2/baseline/seg p3/t2 p3/AX_T2 p3/flair p4/x",
        "in/BraTS-GLI-00001-000-{} t1c t2f seg",
        "in/msd/labelsTr/a",
    )
    scan_factory.save(root / "in/msd/imagesTr/a.nii", np.stack([scan_factory.data["t1"]] * 2, -1))
    (root / "in/msd/dataset.json").write_text(
        '{"modality": ["FLAIR", "T1"], "labels": {"edema": 1, "necrosis": 2, "enhancing": 3}}'
    )
    cases = find_cases(root / "in")
    write_manifest(root / "cases.csv", cases)
    reloaded = find_cases(root / "cases.csv")
    assert [c.id for c in reloaded if c.error] == [c.id for c in cases if c.error] == ["p3", "p4"]
    usable = [[replace(c, warnings=()) for c in cs if not c.error] for cs in (cases, reloaded)]
    assert usable[0] == usable[1] and len(usable[0]) == 4
    assert {m.id: m.convention for m in find_masks(root / "cases.csv")}["a"] == "msd"


@pytest.mark.parametrize(
    ("patient", "visit", "expected_id"),
    [
        ("P1", "28112021 09:30", "P1_28112021 09-30"),
        ("P1", "12/1/2020 0:00", "P1_12-1-2020 0-00"),
        ("2020/17", "2021-03-04T09:30:00", "2020-17_2021-03-04T09-30-00"),
    ],
)
def test_derived_id_is_a_valid_filename(make_empty_images, patient, visit, expected_id):
    path = make_empty_images("flair") / "list.csv"
    path.write_text(f"patient,visit,flair\n{patient},{visit},flair.nii.gz")
    (case,) = find_cases(path)
    assert (case.id, case.patient, case.visit, case.error) == (expected_id, patient, visit, None)


@pytest.mark.parametrize(
    "header", ["T1_gad,FLAIR_3D", "AX T1 post-contrast,3D FLAIR sag", "MPRAGE+C,T2_FLAIR_FS_path"]
)
def test_headings_use_sequence_vocabulary(make_empty_images, header):
    root = make_empty_images("{} a b")
    (root / "list.csv").write_text(f"{header}\na.nii.gz,b.nii.gz")
    (case,) = find_cases(root / "list.csv")
    assert case.sequences == {"t1ce": root / "a.nii.gz", "flair": root / "b.nii.gz"}


@pytest.mark.parametrize("heading", ["T1_gad_final", "FLAIR_registered", "post_contrast"])
def test_image_column_with_unclear_heading_is_rejected(scan_factory, make_empty_images, heading):
    path = make_empty_images("{} a b") / "list.csv"
    path.write_text(f"t2,{heading}\na.nii.gz,b.nii.gz")
    assert repr(heading) in scan_factory.get_error_message(find_cases, path)


def test_unread_image_column_is_logged(make_empty_images, caplog):
    path = make_empty_images("{} a b") / "list.csv"
    path.write_text(
        "t2,t2_old,scan_b,dwi,flair_date,t1_date\na.nii.gz,b.nii.gz,b.nii.gz,b.nii.gz,1/2/2020,#N/A"
    )
    assert list(find_cases(path)[0].sequences) == ["t2"]
    assert [record.args[0] for record in caplog.records] == ["t2_old", "scan_b"]
