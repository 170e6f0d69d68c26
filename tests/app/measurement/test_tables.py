"""`zoo measure`, on stored results and on other tools' masks."""

import csv
import json
import shutil
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from typer.testing import CliRunner

import zoo
from zoo.cli import app
from zoo.datasets.discovery import resolve_single_case
from zoo.measurement import measurements, visit_registration
from zoo.measurement.api import write_tables
from zoo.outputs.result import Result
from zoo.outputs.store import CaseFailure, OutputStore
from zoo.preprocessing.reference_masks import read_reference
from zoo.preprocessing.scan import read_scan
from zoo.tables import read_csv, write_csv
from zoo_core.testing.phantom import SMALL_SHAPE, write_phantom


def save_result(
    directory, out, visit=None, regions=("wt", "tc", "et"), model="oracle", checked=True
):
    case = replace(resolve_single_case(directory), patient="ann" if visit else "", visit=visit)
    scan = replace(read_scan(case, check_content=False), content_checked=checked)
    reference = read_reference(case, scan)
    probabilities = {region: reference[region].astype(np.float32) for region in regions}
    Result(scan, probabilities, identity={"model": model}).save(out)


@pytest.fixture(scope="module")
def scan_template(tmp_path_factory):
    root = tmp_path_factory.mktemp("measure")
    for seed, name in enumerate(("a", "b", "c")):
        write_phantom(root / name, seed=seed, shape=SMALL_SHAPE)
    return root


@pytest.fixture
def scans(scan_template, tmp_path):
    return shutil.copytree(scan_template, tmp_path / "scans")


@pytest.fixture
def out(scans, tmp_path):
    save_result(scans / "a", tmp_path / "out")
    return tmp_path / "out"


def edit_mask(path, edit_labels, shift_mm=0):
    image = nib.load(path)
    affine = nib.affines.from_matvec(np.eye(3), [shift_mm, 0, 0]) @ image.affine
    nib.save(nib.Nifti1Image(edit_labels(np.asarray(image.dataobj)), affine), path)


def add_left_lesion(labels):
    labels[33:39, 25:31, 18:24] = 4
    return labels


def read_table(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def test_segment_and_measure_write_equal_tables_without_reading_masks(out, monkeypatch):
    monkeypatch.setattr(measurements, "read_regions", None)
    monkeypatch.setattr(measurements, "read_scan", None)
    OutputStore(out).set_failure("z", CaseFailure("z", "Missing flair."))
    write_tables(OutputStore(out))
    written = {path: path.read_bytes() for path in out.glob("*.csv")}
    tables = zoo.measure(out)
    assert len(written) == 3 and all(path.read_bytes() == text for path, text in written.items())
    assert [(row["status"], row["side"]) for row in tables.rows] == [
        ("done", "right"),
        ("failed", None),
    ]
    assert tables.failures == [{"case": "z", "error": "Missing flair."}]
    assert tables.lesions[0]["wt_ml"] == tables.rows[0]["wt_ml"] and not tables.changes
    assert (
        (out / "changes.csv")
        .read_text("utf-8-sig")
        .startswith("patient,before,after,wt_change_pct,")
    )
    json.dumps([tables.rows, tables.lesions])


def test_an_edited_mask_keeps_its_sides_without_the_scans_unless_it_was_moved(out, scans):
    shutil.rmtree(scans)
    edit_mask(out / "a.nii.gz", add_left_lesion)
    tables = zoo.measure(out)
    (row,) = tables.rows
    assert (row["status"], row["lesions"], row["side"]) == ("edited", 2, "bilateral")
    assert [lesion["side"] for lesion in tables.lesions] == ["right", "left"]
    assert [lesion["side"] for lesion in zoo.open_result(out, "a").lesions] == ["right", "left"]
    assert tables.lesions[1]["longest_mm"] == pytest.approx(6 * 2**0.5, abs=1)
    edit_mask(out / "a.nii.gz", np.copy, shift_mm=30)
    assert zoo.measure(out).rows[0]["side"] == "unknown"


@pytest.mark.parametrize("absent_fields", [(), ("anatomy", "inputs")])
def test_record_of_earlier_release_is_measured_once(out, monkeypatch, absent_fields):
    expected = zoo.measure(out)
    record = json.loads((out / "a.json").read_text())
    record["lesions"] = [{k: x[k] for k in ("volumes_ml", "centre_mm")} for x in record["lesions"]]
    for name in absent_fields:
        del record[name]
    (out / "a.json").write_text(json.dumps(record))
    assert zoo.measure(out) == expected
    monkeypatch.setattr(measurements, "read_regions", None)
    monkeypatch.setattr(measurements, "read_scan", None)
    assert zoo.measure(out) == expected


def test_another_tools_masks_have_sides_only_with_their_scans(out, scans, tmp_path):
    expected = zoo.measure(out).lesions
    (foreign_directory := tmp_path / "foreign_directory").mkdir()
    shutil.copy(out / "a.nii.gz", foreign_directory)
    tables = zoo.measure(foreign_directory, prediction_labels="brats2021")
    assert tables.rows[0]["side"] == "unknown" and "--scans" in tables.notes[0]
    assert (
        zoo.measure(foreign_directory, scans=scans, prediction_labels="brats2021").lesions
        == expected
    )
    (foreign_directory / "b.nii.gz").write_bytes(b"")
    run = CliRunner().invoke(app, ["measure", str(foreign_directory), "--labels", "brats2021"])
    assert run.exit_code == 1 and "b.nii.gz is empty" in run.output
    assert [row["status"] for row in read_table(foreign_directory / "volumes.csv")] == [
        "done",
        "failed",
    ]


def test_unreported_regions_are_empty_and_unchecked_content_is_marked(scans, out):
    save_result(scans / "b", out, regions=("wt",), checked=False)
    save_result(scans / "c", out, regions=("tc", "et"))
    tables = zoo.measure(out)
    _, b, c = tables.rows
    assert b["et_ml"] is b["sum_of_products_mm2"] is c["wt_ml"] is None and c["lesions"] == 1
    assert b["content_checked"] is False and "checks on its content were off" in b["warnings"]
    assert tables.lesions[1]["measurable"] is None


def test_each_later_visit_is_compared_with_the_last_that_has_a_mask(scans, tmp_path):
    out = tmp_path / "out"
    save_result(scans / "a", out, "ses-10", regions=("wt",), model="other")
    save_result(scans / "b", out, "ses-2")
    save_result(scans / "c", out, "ses-baseline")
    OutputStore(out).set_failure("d", CaseFailure("d", "Missing flair.", "ann", "ses-3"))
    tables = zoo.measure(out)
    ml = {row["case"]: row["wt_ml"] for row in tables.rows}
    first, failed, last = tables.changes
    assert [row["before"] + row["after"] for row in tables.changes] == ["cb", "bd", "ba"]
    assert first["wt_change_pct"] == pytest.approx(100 * (ml["b"] / ml["c"] - 1), abs=0.01)
    assert failed["wt_change_pct"] is None and failed["note"] == "d has no mask."
    assert last["et_change_pct"] is None and "model differs" in last["flags"]


def save_moved_visits(scans, out):
    """Save case a as a baseline, and again after a rigid motion, with a second lesion."""
    rotation = Rotation.from_euler("xz", [6, -9], degrees=True).as_matrix()
    directory = shutil.copytree(scans / "a", scans / "later", ignore=shutil.ignore_patterns("*.gz"))
    for path in (scans / "a").glob("*.gz"):
        image = nib.load(path)
        values = np.asarray(image.dataobj)
        values = add_left_lesion(values) if "seg" in path.name else values
        affine = nib.affines.from_matvec(rotation, [25, -30, 12]) @ image.affine
        nib.save(nib.Nifti1Image(values, affine), directory / f"later{path.name[1:]}")
    save_result(scans / "a", out, "baseline")
    save_result(directory, out, "month3")


def test_lesions_are_matched_across_visits_that_are_registered_once(scans, tmp_path):
    pytest.importorskip("zoo_clinical")
    save_moved_visits(scans, out := tmp_path / "out")
    write_tables(
        OutputStore(out), may_fit=False
    )  # as after Ctrl-C, which must not wait for registration
    assert "stopped" in read_table(out / "changes.csv")[0]["note"]
    tables = zoo.measure(out)
    assert [(lesion["change"], lesion["earlier_lesions"]) for lesion in tables.lesions] == [
        *((None, None), ("unchanged", "1"), ("new", None))
    ]
    assert (tables.changes[0]["new_lesions"], tables.changes[0]["note"]) == (1, None)

    shutil.rmtree(scans)
    edit_mask(out / "later.nii.gz", np.zeros_like)
    tables = zoo.measure(out)
    assert tables.lesions[0]["next_change"] == "gone" and tables.changes[0]["wt_change_pct"] == -100


@pytest.mark.parametrize(
    ("register", "message"),
    [(None, "clinical plugin"), (lambda *_: np.eye(4), "differ in anatomy")],
)
def test_failed_registration_compares_only_volumes_and_logs_the_pair(
    scans, tmp_path, monkeypatch, caplog, register, message
):
    monkeypatch.setattr(visit_registration, "find_preparer", lambda kind: register)
    save_moved_visits(scans, tmp_path / "out")
    (change,) = zoo.measure(tmp_path / "out").changes
    assert change["et_change_ml"] == pytest.approx(0.216, abs=0.01)
    assert change["new_lesions"] is None and message in change["note"]
    write_tables(OutputStore(tmp_path / "out"))
    assert f"Visits a to later: {change['note']}" in caplog.text


@given(st.text(st.characters(exclude_categories=["Cs", "Cc"]) | st.sampled_from("\n=,;'\"")))
@settings(max_examples=40)
def test_any_note_round_trips_through_csv(tmp_path_factory, note):
    assume(not note.lstrip().startswith("'"))
    path = tmp_path_factory.getbasetemp() / "notes.csv"
    write_csv(path, [{"case": "a", "note": note.strip()}])
    assert [row["note"] for _, row in read_csv(path, ["case"])] == [note.strip()]


def test_verdicts_join_the_table_and_last_until_the_mask_changes(out, tmp_path):
    zoo.measure(out)
    result = zoo.open_result(out, "a")
    mask_hash = measurements.MaskMeasurements(OutputStore(out), result.mask_file, result).mask_hash
    note = '=1+1; "sure",\nreally'
    file = tmp_path / "mine.csv"
    file.write_text(
        f'Review\n\nCase;Verdict;Note;Mask\nA;To correct ;"\'=1+1; ""sure"",\nreally";{mask_hash}\n'
    )
    zoo.measure(out, verdicts=file)
    (row,) = write_tables(OutputStore(out))
    assert (row["verdict"], row["verdict_note"]) == ("to correct", note)
    assert read_table(out / "volumes.csv")[0]["verdict_note"].startswith("'=1")
    edit_mask(out / "a.nii.gz", add_left_lesion)
    assert zoo.measure(out).rows[0]["verdict"] == "outdated"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("case,verdict\na,fine\n", "Line 2 .* 'fine'"),
        ("case,verdict\nq,accepted\n", "not in .*: q"),
        ("case,verdict\na,accepted\na,rejected\n", "second verdict"),
        ("case,verdict,note\na,accepted,one, two\n", "more cells"),
        ("case,verdict,time\na,accepted,1/2/24\n", "Line 2 .* time '1/2/24'"),
        ("a,accepted\n", "no line with the headings"),
    ],
)
def test_invalid_verdicts_raise(out, tmp_path, text, message):
    (tmp_path / "v.csv").write_text(text)
    with pytest.raises(zoo.ZooError, match=message):
        zoo.measure(out, verdicts=tmp_path / "v.csv")


@pytest.mark.parametrize(
    ("mask_and_time", "expected", "outcome"),
    [
        (",2024-03-01T09:00:00.000Z", "rejected", "skipped"),
        (",2024-03-01T11:00:00+02:00", "rejected", "skipped"),
        ("m0123,", "rejected", "skipped"),  # exported by an earlier release
        (",2024-03-01T10:00:00.001Z", "accepted", "replaced"),
        (",2024-03-01T10:00:00Z", "accepted", "replaced"),  # the same export, corrected
        (",", "accepted", "replaced"),  # typed into a spreadsheet
    ],
)
def test_newer_verdict_takes_precedence(out, tmp_path, caplog, mask_and_time, expected, outcome):
    caplog.set_level("INFO", "zoo")
    for row in ("rejected,,2024-03-01T10:00:00.000Z", f"accepted,{mask_and_time}"):
        (tmp_path / "v.csv").write_text(f"case,verdict,mask,time\na,{row}\n")
        tables = zoo.measure(out, verdicts=tmp_path / "v.csv")
    assert tables.rows[0]["verdict"] == expected
    assert "Verdicts added (1): a." in caplog.text and f"Verdicts {outcome}" in caplog.text


def test_table_not_written_by_zoo_is_not_replaced(out):
    (out / "lesions.csv").write_text("my,own\n")
    with pytest.raises(zoo.ZooError, match="not written by zoo"):
        zoo.measure(out)
