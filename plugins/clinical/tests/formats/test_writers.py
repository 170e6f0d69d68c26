"""The DICOM-SEG, RTSTRUCT and NRRD writers, from an export to a PACS or an editor."""

import json
import shutil
import socket
import subprocess
from types import SimpleNamespace
from urllib.request import ProxyHandler, build_opener

import highdicom as hd
import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from matplotlib.path import Path as PolygonPath
from scipy.spatial.transform import Rotation
from synthetic_dicom import (
    PROTOCOLS,
    make_enhanced_dataset,
    make_slice_datasets,
    save_datasets,
    write_study,
)

import zoo
from zoo.datasets.discovery import find_cases
from zoo_clinical.formats.dicom import DicomSegReader
from zoo_clinical.formats.dicom.rtstruct_writer import trace_contours, write_rtstruct
from zoo_clinical.formats.dicom.seg_writer import write_seg
from zoo_clinical.formats.dicom.source_images import MaskOnSeries
from zoo_clinical.formats.images import LPS_TO_RAS
from zoo_clinical.formats.nrrd import NrrdReader
from zoo_core.errors import CaseError
from zoo_core.images.geometry import align_to_grid

CASE_ID, EDITABLE_WRITERS = "H4471_20210305", ["dicom-seg", "nrrd"]
SEG, NRRD, MASK = f"dicom/{CASE_ID}.dcm", f"nrrd/{CASE_ID}.seg.nrrd", f"{CASE_ID}.nii.gz"
RTSTRUCT = f"rtstruct/{CASE_ID}.dcm"


def assert_same_mask(image, mask):
    assert np.array_equal(align_to_grid(np.asarray(image.dataobj), image, mask), mask.dataobj)


def fill_polygon(polygon, shape):
    pixel_centres = np.indices(shape).reshape(2, -1).T
    return PolygonPath(polygon).contains_points(pixel_centres).reshape(shape)


def rasterise_rtstruct(path, grid):
    """Return each ROI by name, filled on `grid`, whose third axis crosses the source's slices."""
    dataset, masks = pydicom.dcmread(path), {}
    lps_to_index = np.linalg.inv(LPS_TO_RAS @ grid.affine)
    for roi, item in zip(dataset.StructureSetROISequence, dataset.ROIContourSequence, strict=True):
        mask = masks[roi.ROIName] = np.zeros(grid.shape, bool)
        for contour in item.ContourSequence:
            points = nib.affines.apply_affine(
                lps_to_index, np.reshape(contour.ContourData, (-1, 3))
            )
            assert np.ptp(points[:, 2]) < 0.01
            mask[:, :, round(points[0, 2])] |= fill_polygon(points[:, :2], grid.shape[:2])
    return masks


def read_with_highdicom(path):
    volume = hd.seg.segread(path).get_volume(combine_segments=True)
    return nib.Nifti1Image(np.uint8([0, 1, 2, 4])[volume.array], LPS_TO_RAS @ volume.affine)


def list_dciodvfy_errors(path, iod="Segmentation"):
    if not shutil.which("dciodvfy"):
        pytest.skip("dicom3tools is not installed")
    run = subprocess.run(["dciodvfy", path], capture_output=True, errors="replace", check=False)
    assert iod in run.stderr.splitlines()
    return [line for line in run.stderr.splitlines() if "Error" in line]


@pytest.mark.parametrize(
    ("axes", "degrees", "multi_frame"),
    [((0, 1, 2), 0, False), ((0, 2, 1), 0, False), ((1, 2, 0), 0, True), ((1, 0, 2), 17, False)],
    ids=["axial", "coronal", "sagittal", "oblique"],
)
def test_all_writers_match_mask_of_equivalent_nifti(
    segment, images, tmp_path, axes, degrees, multi_frame
):
    rotation = Rotation.from_euler("xz", [degrees, -degrees], degrees=True).as_matrix()
    (tmp_path / "p1").mkdir()
    for name in ("t1ce", "flair"):
        affine = nib.affines.from_matvec(rotation) @ images[name].affine
        image = nib.Nifti1Image(images[name].dataobj, affine)
        nib.save(image, tmp_path / f"p1/{name}.nii")
        datasets = make_slice_datasets(
            image.as_reoriented(np.c_[np.argsort(axes), [1, 1, 1]]), PROTOCOLS[name]
        )
        save_datasets(
            [make_enhanced_dataset(datasets)] if multi_frame else datasets, tmp_path / "export"
        )
    assert not segment(tmp_path / "p1", tmp_path / "plain").failures
    out = tmp_path / "out"
    assert not segment(tmp_path / "export", out, write=[*EDITABLE_WRITERS, "rtstruct"]).failures

    mask = nib.load(tmp_path / "plain/p1.nii.gz")
    assert np.unique(mask.dataobj).tolist() == [0, 1, 2, 4]
    assert_same_mask(nib.load(out / MASK), mask)
    assert_same_mask(read_with_highdicom(out / SEG), mask)
    assert_same_mask(NrrdReader().read(out / NRRD), mask)
    assert not list_dciodvfy_errors(out / SEG)
    assert not list_dciodvfy_errors(out / RTSTRUCT, "RTStructureSet")
    expected_masks = zoo.open_result(out, CASE_ID).masks.values()
    rasterised = rasterise_rtstruct(out / RTSTRUCT, nib.load(out / MASK))
    assert list(rasterised) == ["Whole tumour", "Tumour core", "Enhancing tumour"]
    for actual, expected in zip(rasterised.values(), expected_masks, strict=True):
        assert 2 * np.sum(actual & expected) / (actual.sum() + expected.sum()) >= 0.97


def test_contours_exclude_holes_and_include_islands():
    mask = np.zeros((12, 14), bool)
    mask[:9, 2:12] = True
    mask[2:7, 4:9] = False
    mask[4, 6] = mask[11, 13] = True
    polygons = list(trace_contours(mask))
    assert len(polygons) == 3
    assert np.array_equal(np.any([fill_polygon(p, mask.shape) for p in polygons], axis=0), mask)


@pytest.mark.parametrize(
    ("character_set", "name"),
    [
        (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎"),
        (["", "ISO 2022 IR 149"], "Hong^Gildong=洪^吉洞=홍^길동"),
        (["ISO 2022 IR 6", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎"),
        ("ISO 2022 IR 100", "Müller^Jo"),
        ("", "Doe^John"),
        (None, "Müller^Jo"),
    ],
)
def test_dicom_writers_keep_source_character_set(segment, images, tmp_path, character_set, name):
    tags = {"SpecificCharacterSet": character_set, "PatientName": name}
    export = write_study(tmp_path / "export", {"flair": images["flair"].slicer[:, :, ::2]}, **tags)
    assert not segment(export, tmp_path / "out", write=["dicom-seg", "rtstruct"]).failures
    for file_name in (SEG, RTSTRUCT):
        dataset = pydicom.dcmread(tmp_path / "out" / file_name)
        assert dataset.PatientName == name
        assert dataset.get("SpecificCharacterSet") == (character_set or None)


@pytest.mark.parametrize("writer", ["dicom-seg", "rtstruct"])
def test_missing_source_element_is_named(segment, images, tmp_path, writer):
    export = write_study(tmp_path / "export", {"flair": images["flair"]}, FrameOfReferenceUID=None)
    (failure,) = segment(export, tmp_path / "out", write=[writer]).failures
    assert "FrameOfReferenceUID is missing" in failure["error"]


@pytest.mark.parametrize("keyword", ["SOPInstanceUID", "Rows", "Modality"])
def test_write_error_names_keyword(keyword):
    mask = MaskOnSeries(SimpleNamespace(id="case"), SimpleNamespace(name="5"), None, [])
    with pytest.raises(CaseError, match=f": {keyword} is"), mask.convert_write_errors("SEG"):
        getattr(pydicom.Dataset(), keyword)


@pytest.fixture
def out(segment, export, tmp_path):
    assert not segment(export, tmp_path / "out", write=EDITABLE_WRITERS).failures
    return tmp_path / "out"


def test_seg_references_source_and_is_reproducible(out, export, tmp_path):
    seg, sources = pydicom.dcmread(out / SEG), [*map(pydicom.dcmread, (export / "SE5").iterdir())]
    for keyword in ("PatientName", "PatientID", "StudyInstanceUID", "FrameOfReferenceUID"):
        assert seg[keyword] == sources[0][keyword]
    assert seg.ReferencedSeriesSequence[0].SeriesInstanceUID == sources[0].SeriesInstanceUID
    positions = {source.SOPInstanceUID: source.ImagePositionPatient for source in sources}
    for frame in seg.PerFrameFunctionalGroupsSequence:
        source = frame.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID
        assert positions[source] == frame.PlanePositionSequence[0].ImagePositionPatient
    assert [
        (item.SegmentedPropertyTypeCodeSequence[0].CodeMeaning, item.SegmentAlgorithmType)
        for item in seg.SegmentSequence
    ] == [(name, "AUTOMATIC") for name in ("Necrosis", "Edema", "Enhancing Lesion")]
    assert len({tuple(item.RecommendedDisplayCIELabValue) for item in seg.SegmentSequence}) == 3
    assert "research only" in seg.SeriesDescription

    write_seg(zoo.open_result(out, CASE_ID), tmp_path / "again.dcm")
    assert (tmp_path / "again.dcm").read_bytes() == (out / SEG).read_bytes()


def test_correction_propagates_between_formats(segment, out, export):
    first = pydicom.dcmread(out / SEG).SOPInstanceUID
    image = sitk.ReadImage(out / NRRD)
    image[:20, :, :] = 0
    sitk.WriteImage(image, out / NRRD)
    corrected = NrrdReader().read(out / NRRD)
    assert not segment(export, out).failures
    assert_same_mask(nib.load(out / MASK), corrected)
    assert_same_mask(DicomSegReader().read(out / SEG), corrected)
    seg = pydicom.dcmread(out / SEG)
    assert first != seg.SOPInstanceUID
    assert seg.SegmentSequence[0].SegmentAlgorithmType == "SEMIAUTOMATIC"

    seg.PixelData = bytes(len(seg.PixelData))
    seg.save_as(out / SEG)
    assert not segment(export, out).failures
    assert not np.any(nib.load(out / MASK).dataobj)


def test_shards_split_export_and_rerun_skips_it(segment, images, tmp_path):
    for date in ("20200101", "20210101"):
        save_datasets(
            make_slice_datasets(images["flair"], PROTOCOLS["flair"] | {"StudyDate": date}),
            tmp_path / "export",
        )
    for shard in (1, 2):
        segment(tmp_path / "export", tmp_path / "out", shard=f"{shard}/2")
        masks = {path: path.stat().st_mtime_ns for path in (tmp_path / "out").glob("*.nii.gz")}
        assert len(masks) == shard
    assert not segment(
        shutil.move(tmp_path / "export", tmp_path / "moved"), tmp_path / "out"
    ).failures
    assert masks == {path: path.stat().st_mtime_ns for path in masks}


def compute_dice_rows(predictions, references, **options):
    cases = zoo.evaluate(predictions, references, **options).cases
    return [(case, region, row["dice"]) for case in cases for region, row in cases[case].items()]


def test_seg_and_nrrd_serve_as_predictions_and_references(out, export, tmp_path):
    perfect = [(CASE_ID, region, 1) for region in ("wt", "tc", "et")]
    for written in (out / "dicom", out / SEG, out / "nrrd", out / NRRD):
        assert compute_dice_rows(written, out) == perfect
    assert (
        compute_dice_rows(out, out / "dicom")
        == compute_dice_rows(out, out / "nrrd", reference_labels="msd")
        == perfect
    )

    # Inside an export, an automatic SEG is not the reference, but a manual one is.
    shutil.copy(out / SEG, export / "IM1")
    assert find_cases(export)[0].reference is None
    volume = hd.seg.segread(out / SEG).get_volume(combine_segments=True)
    descriptions = pydicom.dcmread(out / SEG).SegmentSequence
    for description in descriptions:
        description.SegmentAlgorithmType, description.SegmentLabel = "MANUAL", "Segment"
    sources = [pydicom.dcmread(path) for path in (export / "SE5").iterdir()]
    sources[0].AccessionNumber = ""
    descriptions = list(map(hd.seg.SegmentDescription.from_dataset, descriptions))
    manual_seg = hd.seg.Segmentation(
        sources, volume, "BINARY", descriptions, "1.2", 7, "1.3", 1, "Viewer", "V", "1", "1"
    )
    manual_seg.save_as(export / "IM2")
    assert DicomSegReader().read(export / "IM2").shape[0] < volume.shape[0]
    assert compute_dice_rows(out, export) == compute_dice_rows(export / "IM2", out) == perfect
    (finding,) = zoo.check(export, check_content=False).findings
    assert (finding.case.convention, finding.refused) == ("brats2021", None)


def test_seg_prefers_unmoved_series(out, tmp_path):
    saved = zoo.open_result(out, CASE_ID)
    shift = nib.affines.from_matvec(np.eye(3), [2, 0, 0]).tolist()
    saved.record = saved.record.model_copy(update={"transforms": {"t1ce": shift}})
    write_seg(saved, tmp_path / "unmoved.dcm")
    assert_same_mask(read_with_highdicom(tmp_path / "unmoved.dcm"), saved.labels)
    assert pydicom.dcmread(tmp_path / "unmoved.dcm").SeriesNumber == 90_002

    only = {"sequences": {"t1ce": saved.record.sequences["t1ce"]}}
    saved.record = saved.record.model_copy(update=only)
    write_seg(saved, tmp_path / "moved.dcm")
    moved = nib.Nifti1Image(np.asarray(saved.labels.dataobj), shift @ saved.labels.affine)
    assert_same_mask(read_with_highdicom(tmp_path / "moved.dcm"), moved.slicer[2:])


def test_result_without_t1ce_has_one_segment(segment, images, tmp_path):
    anonymised = dict.fromkeys(["PatientName", "PatientBirthDate", "PatientSex", "StudyID"])
    export = write_study(tmp_path / "export", {"flair": images["flair"]}, **anonymised)
    assert not segment(export, tmp_path / "out", write=EDITABLE_WRITERS).failures
    for image in (
        DicomSegReader().read(tmp_path / "out" / SEG),
        NrrdReader().read(tmp_path / "out" / NRRD),
    ):
        assert image.extra["label_convention"] == "binary" and np.max(image.dataobj) == 1
    assert not list_dciodvfy_errors(tmp_path / "out" / SEG)


def test_seg_requires_dicom_input(segment, images, tmp_path):
    (tmp_path / "p1").mkdir()
    for name in ("t1ce", "flair"):
        nib.save(images[name], tmp_path / f"p1/{name}.nii")
    assert "this case has none" in str(
        segment(tmp_path / "p1", tmp_path / "a", write=EDITABLE_WRITERS).failures
    )
    assert not segment(tmp_path / "p1", tmp_path / "b", write=["nrrd"]).failures


@pytest.fixture
def orthanc(tmp_path):
    """Start an Orthanc server on the loopback interface, and yield a function that calls it."""
    if not (program := shutil.which("Orthanc") or shutil.which("/usr/sbin/Orthanc")):
        pytest.skip("Orthanc is not installed")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    settings = {
        "HttpPort": port,
        "HttpBindAddresses": ["127.0.0.1"],
        "RemoteAccessAllowed": False,
        "DicomServerEnabled": False,
        "StorageDirectory": str(tmp_path / "archive"),
        "SyncStorageArea": False,
    }
    (tmp_path / "orthanc.json").write_text(json.dumps(settings))

    def call_api(path, data=None):
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/{path}", data) as reply:
            return json.load(reply)

    with subprocess.Popen([program, tmp_path / "orthanc.json"], stderr=subprocess.PIPE) as server:
        try:
            assert any(b"Orthanc has started" in line for line in server.stderr)
            yield call_api
        finally:
            server.kill()


def test_pacs_stores_seg_and_rtstruct_under_source_study(out, export, orthanc):
    source = orthanc("instances", next((export / "SE5").iterdir()).read_bytes())
    write_rtstruct(zoo.open_result(out, CASE_ID), out / "rtstruct.dcm")
    for path in (out / SEG, out / "rtstruct.dcm"):
        reply = orthanc("instances", path.read_bytes())
        assert (reply["Status"], reply["ParentStudy"]) == ("Success", source["ParentStudy"])
    series = orthanc(f"studies/{source['ParentStudy']}/series")
    assert sorted(item["MainDicomTags"]["Modality"] for item in series) == ["MR", "RTSTRUCT", "SEG"]
