"""Dispatch to plugin readers, and the errors when none is installed."""

import sys
from dataclasses import dataclass
from importlib.metadata import EntryPoint
from pathlib import Path

import nibabel as nib
import pytest

from zoo.datasets.discovery import find_cases, index_dataset, resolve_single_case
from zoo.datasets.label_conventions import find_labelled_cases, infer_label_conventions
from zoo.datasets.mask_discovery import find_masks
from zoo.preprocessing.scan import read_scan
from zoo_core import registry
from zoo_core.cases import Case
from zoo_core.cases.readers import Found, Reader
from zoo_core.hookspecs import ReaderSpec, hookimpl
from zoo_core.images.labels import read_labels

DICOM = bytes(128) + b"DICM"


@dataclass(frozen=True)
class Series:
    directory: Path
    number: str
    names = ("X1_20200304", "X1", "2020-03-04")

    def files(self):
        return [self.directory / f"IM{self.number}"]


class FakeReader(Reader):
    find_calls = ()

    def read(self, path):
        return nib.Nifti1Image.from_bytes(path.read_bytes())

    def find(self, files):
        FakeReader.find_calls += (list(files),)
        claimed = frozenset(path for path in files if path.name.startswith("IM"))
        cases = [Case("heap", {"flair": Series(path.parent, "1")}) for path in sorted(claimed)[:1]]
        return Found(cases, [("series 2", "a localiser")], claimed)

    def resolve_part(self, path, name):
        return Series(path, name) if name.isdigit() else None


@hookimpl
def zoo_readers():
    return [ReaderSpec("fake", "fake_reader:FakeReader", endings=(".vol",))]


@pytest.fixture
def install_plugins(monkeypatch):
    """Return a function that installs only the named plugin modules."""

    def install(*names):
        points = [EntryPoint(name, name, "glioma_zoo") for name in names]
        monkeypatch.setattr(registry, "entry_points", lambda group: points)
        registry.installed.cache_clear()

    monkeypatch.setitem(sys.modules, "fake_reader", sys.modules[__name__])
    monkeypatch.setattr(FakeReader, "find_calls", ())
    yield install
    registry.installed.cache_clear()


def test_reader_extension_is_used_for_scans_and_masks(scan_factory, tmp_path, install_plugins):
    install_plugins("fake_reader")
    for path in scan_factory.write_case(
        tmp_path / "p1", "{}.nii", "t1 t1ce t2 flair Segmentation.seg"
    ).values():
        path.rename(path.with_suffix(".VOL"))
    case = resolve_single_case(tmp_path)
    scan_factory.assert_matches_expected(read_scan(case))
    assert find_masks(tmp_path)[0].path == find_masks(case.reference)[0].path == case.reference
    assert (read_labels(case.reference)[0] == scan_factory.labels).all()
    nifti_files = scan_factory.write_case(tmp_path / "p1", "{}.nii")
    assert resolve_single_case(tmp_path).sequences == nifti_files


def test_reader_is_called_once_and_only_for_possible_images(make_empty_images, install_plugins):
    install_plugins("fake_reader")
    root = make_empty_images("p1/flair")
    for name in ("LICENSE", "ages.csv", "p1/flair.json"):
        (root / name).write_text("text")
    assert len(find_cases(root)) == 1 and not FakeReader.find_calls
    files = [root / "a/IM1", root / "b/IM2.txt"]
    for path in files:
        path.parent.mkdir()
        path.write_bytes(DICOM)
    found = index_dataset(root)
    assert [(case.id, case.error) for case in found.cases] == [("p1", None), ("heap", None)]
    assert FakeReader.find_calls == (files,) and found.list_skipped_files() == [
        ("series 2", "a localiser")
    ]
    assert resolve_single_case(files[0]).id == "heap"
    (root / "DICOMDIR").write_bytes(DICOM)
    assert resolve_single_case(root / "DICOMDIR").id == "heap"


def test_manifest_cell_selects_series_unless_file_exists(make_empty_images, install_plugins):
    install_plugins("fake_reader")
    root = make_empty_images("study/a#1")
    (root / "list.csv").write_text("id,flair\na,study#3\nb,study/a#1.nii.gz\nc,study#x\n")
    part, file, neither = find_cases(root / "list.csv")
    assert part.sequences == {"flair": Series(root / "study", "3")}
    case = resolve_single_case(flair=root / "study#3")
    assert (case.id, case.patient, case.visit) == Series.names
    assert file.sequences == {"flair": root / "study/a#1.nii.gz"}
    assert "Line 4" in neither.error and "'x'" in neither.error


def test_missing_reader_error_names_plugin(scan_factory, tmp_path, install_plugins):
    install_plugins()
    names = ["a/t1.nrrd", "b/t1.mha", "c/t1.hdr", "c/t1.img", "d/t1.mgz", "e/s1/IM1", "e/s2/IM1"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(DICOM if "IM" in name else b"voxels")
    cases = find_cases(tmp_path)
    assert [case.id for case in cases] == list("abcde")
    for case in cases:
        message = scan_factory.get_error_message(read_scan, case, accepts=[frozenset({"t1"})])
        assert "pip install ./plugins/clinical" in message
    assert "plugins/clinical" in scan_factory.get_error_message(find_cases, tmp_path / "e/s1/IM1")


def test_unknown_segments_require_spelled_out_convention(
    scan_factory, make_empty_images, install_plugins, monkeypatch
):
    install_plugins("fake_reader")
    root = make_empty_images("p1/flair")
    (root / "p1/seg.vol").touch()
    image = scan_factory.make_image(scan_factory.regions["et"].astype("uint8"))
    image.extra["label_error"] = "Segment 1 is unknown."
    monkeypatch.setattr(FakeReader, "read", lambda self, path: image)
    for override in (None, "brats2021"):
        (mask,) = infer_label_conventions(find_masks(root), override)
        assert (mask.convention, mask.error) == (None, "Segment 1 is unknown.")
    assert "Segment 1" in scan_factory.get_error_message(find_labelled_cases, [root], None)
    (mask,) = infer_label_conventions(find_masks(root), "et=1")
    assert (mask.convention, mask.error) == ("et=1", None)
