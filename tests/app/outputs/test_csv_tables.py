"""CSV files open correctly in a spreadsheet, and are read back."""

import codecs
import shutil

import pytest

import zoo
from zoo.tables import format_text_table, read_csv, write_csv


@pytest.mark.parametrize("text", ["Müller", "王伟", "Wałęsa; 5 mm³", "Miller"])
def test_only_non_ascii_table_has_a_byte_order_mark(tmp_path, text):
    path = tmp_path / "table.csv"
    write_csv(path, [{"case": text}])
    assert path.read_bytes().startswith(b"case" if text.isascii() else codecs.BOM_UTF8 + b"case")
    assert read_csv(path, ["case"]) == [(2, {"case": text})]


def test_tables_with_a_byte_order_mark_are_read_and_replaced(stub_model, cohort_template, tmp_path):
    case_directory, out = tmp_path / "Müller", tmp_path / "out"
    case_directory.mkdir()
    for path in (cohort_template / "p0").glob("*.nii.gz"):
        shutil.copy(path, case_directory / path.name.removeprefix("p0_"))
    manifest = tmp_path / "cases.csv"
    zoo.check(case_directory, csv=manifest, check_content=False)
    zoo.segment(manifest, out, model=stub_model.StubModel(), check_content=False)
    assert [row["case"] for row in zoo.measure(out).rows] == ["Müller"]
    for path in (manifest, out / "volumes.csv", out / "lesions.csv"):
        assert path.read_bytes().startswith(codecs.BOM_UTF8)
    assert not (out / "earlier").exists()


def test_text_table_aligns_wide_characters_and_ignores_markup():
    rows = [["case", "[b]ml"], ["王伟", "1.5"]]
    assert format_text_table(rows) == "case  [b]ml\n王伟    1.5"
