"""Exports of a writer that has no reader."""

import zoo
from zoo.outputs.exports import list_edited_exports
from zoo.outputs.store import OutputStore
from zoo_core.hookspecs import WriterSpec
from zoo_core.registry import Entry, installed


def write_volume(saved, path):
    path.write_text(str(saved.volumes_ml["wt"]))


def test_edited_export_without_a_reader_is_kept(stub_model, cohort_template, tmp_path, monkeypatch):
    spec = WriterSpec("text", f"{__name__}:write_volume", file="text/{case}.txt")
    monkeypatch.setitem(installed()._entries["writer"], "text", [Entry("test", spec)])
    options = {"model": stub_model.StubModel(), "check_content": False, "write": "text"}
    (row,) = zoo.segment(cohort_template / "p0", tmp_path, **options).rows
    export_path = tmp_path / "text/p0.txt"
    assert float(export_path.read_text()) == row["wt_ml"]
    export_path.write_text("edited")
    assert "1 already done" in str(zoo.segment(cohort_template / "p0", tmp_path, **options))
    assert list_edited_exports(OutputStore(tmp_path), "p0") == []
    assert export_path.read_text() == "edited"
