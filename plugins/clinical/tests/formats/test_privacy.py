"""No output but the DICOM objects contains the patient's identity or a part of an export's path."""

import csv
import gzip
import json
import random
import re
import shutil
from pathlib import Path

import nibabel as nib
import pytest
from synthetic_dicom import PROTOCOLS, make_slice_datasets, save_datasets, write_study

import zoo
from zoo.datasets.discovery import find_cases
from zoo_clinical.formats.dicom.privacy import PatientIdentity, hash_text

CASE_ID = "H4471_20210305"
IDENTITY_PATTERN = r"(?i)quix|dulcinea|1957\W?04\W?23|23\W?04\W?1957|toboso|mancha"
ALPHABETS = ("bcdfghjklmnpqrstvwxz", "BCDGJKQXZ", "øłęßñåüzq", "王伟李娜张敏", "жшщюяфд")


def read_output_text(directory):
    """Return the names and contents of all files but DICOM objects, with escapes decoded."""
    texts = []
    for path in directory.rglob("*"):
        if path.is_file() and path.suffix != ".dcm":
            data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
            # Long runs of base64 contain any short word by chance.
            text = re.sub(r"(?a)[\w+/]{200,}", "", data.decode(errors="replace"))
            text = re.sub(r"\\u([0-9a-f]{4})", lambda match: chr(int(match[1], 16)), text)
            texts += [str(path.relative_to(directory)), text]
    return "\n".join(texts)


def write_flair(directory, images, **tags):
    thick_slices = images["flair"].slicer[:, :, ::3]
    return save_datasets(make_slice_datasets(thick_slices, PROTOCOLS["flair"] | tags), directory)


@pytest.fixture
def named_export(images, tmp_path):
    """An export with the identity in its paths, descriptions and comments, and one bad series."""
    directory = tmp_path / "Mancha/QUIXOETE_Dulcinea_23.04.1957/H4471"
    tags = {"SeriesDescription": "dulcineaQuixote 19570423 H4471", "ImageComments": "Quixote"}
    write_study(directory, images, **tags)
    (directory / "SE4").rename(directory / "Dulcie's FLAIR")
    datasets = make_slice_datasets(images["t2"], PROTOCOLS["t2"] | tags | {"SeriesNumber": 9})
    paths = save_datasets(datasets, directory)
    paths[3].rename(directory / "Quixote.dcm").write_bytes(paths[4].read_bytes()[:200])
    return directory


def test_only_seg_contains_identity(segment, named_export, tmp_path, capfd):
    out = tmp_path / "out"
    run = segment(named_export, out, write=["dicom-seg", "nrrd"], picture=True, probabilities=True)
    assert not run.failures
    zoo.report(out)
    checked = zoo.check(named_export, csv=out / "cases.csv", check_content=False)
    text = "\n".join([read_output_text(out), repr(checked), repr(run.rows), *capfd.readouterr()])
    assert all(word in text for word in ("<html", "series 9 * * *", "lacks a slice"))
    assert not re.findall(IDENTITY_PATTERN, text) and "Dulcie" not in text
    assert b"Dulcinea" in (out / f"dicom/{CASE_ID}.dcm").read_bytes()
    assert zoo.open_result(out, CASE_ID).case.sequences["flair"].open().shape


@pytest.mark.parametrize("seed", range(3))
def test_no_word_of_a_path_reaches_any_output(segment, images, tmp_path, seed):
    rng, words = random.Random(seed), ["23-Apr-1957", tmp_path.name]

    def make_name():
        words.extend("".join(rng.choices(rng.choice(ALPHABETS), k=7)) for _ in range(2))
        return rng.choice(["_", " ", "^", ", "]).join(words[-2:])

    root = tmp_path / "23-Apr-1957" / make_name()
    patient_directory = root / make_name()
    tags = {"SeriesDescription": make_name(), "SpecificCharacterSet": "ISO_IR 192"}
    write_flair(patient_directory / make_name(), images, **tags)
    write_flair(root / make_name(), images, PatientID="B2")[4].unlink()
    damaged_path, *others = write_flair(root / make_name(), images, PatientID="C3")
    damaged_path.write_bytes(damaged_path.read_bytes()[:200])
    for path in others:
        path.unlink()
    nifti_path = patient_directory / f"{make_name() + '_' if seed else ''}flair.nii.gz"
    nib.save(images["flair"], nifti_path)
    nib.save(images["seg"], str(nifti_path).replace("flair.nii", "seg.nii"))

    out = tmp_path / "out"
    run = segment(root, out, write=["nrrd"])
    assert sorted(row["status"] for row in run.rows) == ["done", "done", "failed", "failed"]
    zoo.report(out, reference_labels="brats2021")
    manifest = root / f"{make_name()}.csv"
    series = f"{patient_directory.name}#4"
    with manifest.open("w", newline="") as file:
        rows = [("P1", series, nifti_path), ("P2", f"{series}7"), ("P3", f"{make_name()}#4")]
        csv.writer(file).writerows([("id", "flair", "t2"), *rows])
    assert len(segment(manifest, out / "listed").failures) >= 2
    text = read_output_text(out).casefold()
    assert not [word for word in words if word.casefold() in text]


def test_scans_option_replaces_user_cache(segment, export, tmp_path, user_cache):
    out = tmp_path / "out"
    assert not segment(export, out).failures
    shutil.rmtree(user_cache)
    assert "--scans" in " ".join(zoo.report(out).notes)
    assert not zoo.report(out, scans=export).notes


@pytest.mark.parametrize("pseudonyms", [{"id": "P1", "patient": "P"}, {}])
def test_manifest_supplies_pseudonyms(segment, named_export, tmp_path, pseudonyms):
    manifest, out = tmp_path / "cases.csv", tmp_path / "out"
    zoo.check(named_export, csv=manifest, check_content=False)
    (row,) = csv.DictReader(manifest.read_text("utf-8-sig").splitlines())
    row = {name: row[name] for name in PROTOCOLS} | pseudonyms
    manifest.write_text("\n".join([",".join(row), ",".join(row.values())]))
    (row,) = segment(manifest, out, write=["dicom-seg"]).rows
    assert (row["case"], row["status"]) == (pseudonyms.get("id", CASE_ID), "done")
    pattern = f"{IDENTITY_PATTERN}|H4471" if pseudonyms else IDENTITY_PATTERN
    assert not re.findall(pattern, read_output_text(out))


def test_nifti_case_apart_from_export_keeps_its_id(images, tmp_path):
    write_flair(tmp_path / "patient_01/dicom", images)
    for name in ("patient_01/nifti", "patient_02"):
        (tmp_path / name).mkdir()
        nib.save(images["flair"], tmp_path / name / f"{name[:10]}_flair.nii")
    case_ids = [re.sub("-.*", "", case.id) for case in find_cases(tmp_path)]
    assert sorted(case_ids) == [CASE_ID, "anon", "patient_02"]


def test_release_0_1_directory_resumes_under_its_old_id(segment, images, tmp_path):
    export, out, old_id = tmp_path / "Walesa", tmp_path / "out", "WALESA1_20210305"
    write_study(
        export,
        {"flair": images["flair"]},
        PatientID="WALESA1",
        PatientName="Wałęsa^Lech",
        SpecificCharacterSet="ISO_IR 192",
    )
    (tmp_path / "cases.csv").write_text(f"id,flair\n{old_id},Walesa#4\n")
    assert not segment(tmp_path / "cases.csv", out).failures
    record = json.loads((out / f"{old_id}.json").read_text())
    entry = record["sequences"]["flair"]
    del entry["location"], entry["number"]
    hashed_directory = Path(export, f"{{{hash_text('SE4', 3)}}}")
    entry |= {"cell": f"{export}#4", "label": "series 4 AX FLAIR", "folder": str(hashed_directory)}
    (out / f"{old_id}.json").write_text(json.dumps(record))

    assert zoo.open_result(out, old_id).case.sequences["flair"].open().shape
    assert "0 segmented, 1 already done, 0 failed" in str(segment(export, out))
    assert [row["case"] for row in zoo.measure(out).rows] == [old_id]
    assert "Walesa" not in (out / f"{old_id}.json").read_text()


@pytest.mark.parametrize(
    ("patient_id", "name", "is_safe"),
    [
        ("TCGA-02-0006", "TCGA-02-0006", True),
        ("ANON17", "Anon^Patient", True),
        ("LIVER2", "Li^Wu", True),
        ("PAT001", "Quixöte^Dulcinea", True),
        ("0048213", "王^伟", True),
        ("LIWU2", "Li^Wu", False),
        ("mueller_7", "Müller^Jo", False),
        ("BJOERN01", "Sørensen^Bjørn", False),
        ("Walesa2", "Wałęsa^Lech", False),
        ("WANGWEI3", "王^伟", False),
        ("IVANOV12", "Иванов^Иван", False),
        ("SMIT0042", "Smithson^Ann", False),
        ("JD0042", "Doe^John", False),
        ("Doe John", "Doe^John", False),
        ("Kowalski", "", False),
        ("230457-1234", "Doe^John", False),
        ("X23APR57", "Doe^John", False),
        ("4/23/1957", "Doe^John", False),
        ("", "Doe^John", False),
    ],
)
def test_patient_id_is_kept_only_without_name_or_birth_date(patient_id, name, is_safe):
    assert PatientIdentity(patient_id, (name,), "19570423", "M").is_id_safe == is_safe


BLANKED = {"PatientName": "Anonymous", "PatientBirthDate": ""}


@pytest.mark.parametrize(
    ("first_tags", "second_tags", "patient_count"),
    [
        ({}, {"PatientName": "Panza^Sancho"}, 2),
        ({}, {"PatientBirthDate": "19610101"}, 2),
        ({}, {"PatientSex": "M"}, 2),
        ({}, {"PatientName": "QUIXOTE^DULCINEA^^", "PatientSex": "", "PatientBirthDate": ""}, 1),
        ({"PatientID": ""}, {}, 1),
        (BLANKED | {"PatientID": ""}, {}, 2),
        (BLANKED | {"PatientID": "ANONYMOUS"}, {}, 2),
        (BLANKED | {"PatientID": "000000"}, {}, 2),
    ],
)
def test_studies_are_one_patient_only_if_identities_agree(
    images, tmp_path, first_tags, second_tags, patient_count
):
    write_flair(tmp_path, images, **first_tags)
    write_flair(tmp_path, images, **first_tags | second_tags, StudyDate="20220101")
    assert len({case.patient for case in find_cases(tmp_path)}) == patient_count


@pytest.mark.parametrize(("name", "has_change"), [("Quixote^Dulcinea", True), ("Panza^S", False)])
def test_separate_runs_compare_visits_only_if_identities_agree(
    segment, images, tmp_path, name, has_change
):
    for index, tags in enumerate([{}, {"PatientName": name, "StudyDate": "20220101"}]):
        flair = nib.Nifti1Image(
            images["flair"].get_fdata() * (1 + index / 100), images["t1"].affine
        )
        export = write_study(tmp_path / str(index), {"flair": flair}, **tags)
        assert not segment(export, tmp_path / "out").failures
    changes = zoo.measure(tmp_path / "out").changes
    assert any(row["wt_change_pct"] is not None for row in changes) == has_change
