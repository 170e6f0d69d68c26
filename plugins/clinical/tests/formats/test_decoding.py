"""A series decodes to the same volume in any encoding, or raises an error with the reason."""

import pickle
import shutil
import subprocess
from copy import deepcopy

import dcm2niix
import nibabel as nib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import uid
from scipy.spatial.transform import Rotation
from synthetic_dicom import PROTOCOLS, make_enhanced_dataset, make_slice_datasets, save_datasets

from zoo_clinical.formats.dicom import DicomReader, decoding
from zoo_core.errors import CaseError
from zoo_core.images.geometry import align_to_grid
from zoo_core.images.sources import source_from_entry

VOXELS = np.random.default_rng(0).integers(0, 900, (36, 34, 9)).astype(np.int16)
IMAGE = nib.Nifti1Image(VOXELS, nib.affines.from_matvec(np.diag([-0.9, -1.1, 3]), [20, 30, -7]))


def make_t2_datasets(image=IMAGE, **tags):
    return make_slice_datasets(image, PROTOCOLS["t2"] | tags)


def find_studies(directory):
    return DicomReader().find(sorted(path for path in directory.rglob("*") if path.is_file()))


def open_t2(directory):
    (case,) = find_studies(directory).cases
    return case.sequences["t2"].open()


def assert_same_volume(volume, image=IMAGE):
    np.testing.assert_allclose(
        align_to_grid(volume.read_values(), volume, image), image.dataobj, rtol=1e-5
    )


def run_dcm2niix(directory, out):
    subprocess.run([dcm2niix.bin, "-g", "i", "-o", out, directory], check=True, capture_output=True)
    (path,) = out.glob("*.nii")
    return nib.load(path)


@pytest.mark.parametrize("multi_frame", [False, True])
@pytest.mark.parametrize(
    "syntax",
    [
        "ExplicitVRLittleEndian",
        "ImplicitVRLittleEndian",
        "ExplicitVRBigEndian",
        "DeflatedExplicitVRLittleEndian",
        "RLELossless",
        "JPEGLosslessSV1",
        "JPEGLSLossless",
        "JPEG2000Lossless",
    ],
)
def test_transfer_syntaxes_decode_identically(tmp_path, syntax, multi_frame):
    datasets = [make_enhanced_dataset(make_t2_datasets())] if multi_frame else make_t2_datasets()
    commands = {"JPEGLosslessSV1": ["dcmcjpeg", "+e1"], "ExplicitVRBigEndian": ["dcmconv", "+tb"]}
    if syntax in commands and not shutil.which(commands[syntax][0]):
        pytest.skip("DCMTK is not installed")
    for dataset in () if syntax in commands else datasets:
        if getattr(uid, syntax).is_compressed:
            dataset.compress(getattr(uid, syntax), generate_instance_uid=False)
        dataset.file_meta.TransferSyntaxUID = getattr(uid, syntax)
    paths = save_datasets(datasets, tmp_path)
    for path in paths if syntax in commands else ():
        subprocess.run([*commands[syntax], path, path], check=True)
    assert_same_volume(open_t2(tmp_path))

    if not syntax.startswith("Deflated"):
        paths[-1].write_bytes(paths[-1].read_bytes()[:-40])
        assert "has a truncated file" in find_studies(tmp_path).cases[0].error


@settings(max_examples=8, derandomize=True, deadline=None, database=None, phases=["generate"])
@given(
    axes=st.permutations(range(3)),
    flips=st.tuples(*[st.sampled_from([-1, 1])] * 3),
    degrees=st.tuples(*[st.integers(-30, 30)] * 3),
    numbers=st.permutations(range(1, 10)),
    multi_frame=st.booleans(),
)
def test_any_plane_and_slice_order_decodes(
    tmp_path_factory, axes, flips, degrees, numbers, multi_frame
):
    rotation = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()[:, axes] * flips
    image = nib.Nifti1Image(VOXELS, nib.affines.from_matvec(rotation) @ IMAGE.affine)
    datasets, directory = make_t2_datasets(image), tmp_path_factory.mktemp("series")
    for dataset, number in zip(datasets, numbers, strict=True):
        dataset.InstanceNumber = number
    datasets.sort(key=lambda dataset: dataset.InstanceNumber)
    save_datasets([make_enhanced_dataset(datasets)] if multi_frame else datasets, directory)
    assert_same_volume(open_t2(directory), image)


@pytest.mark.parametrize("multi_frame", [False, True])
@pytest.mark.parametrize(
    "manufacturer", ["SIEMENS", "Philips Medical Systems", "GE MEDICAL SYSTEMS"]
)
def test_per_slice_scaling_is_applied(tmp_path, manufacturer, multi_frame):
    datasets, slopes = make_t2_datasets(Manufacturer=manufacturer), np.linspace(1, 3, 9)
    for dataset, slope in zip(datasets, slopes, strict=True):
        dataset.RescaleSlope, dataset.RescaleIntercept = slope, 0
    save_datasets([make_enhanced_dataset(datasets)] if multi_frame else datasets, tmp_path)
    assert_same_volume(open_t2(tmp_path), nib.Nifti1Image(VOXELS * slopes, IMAGE.affine))


def test_classic_series_matches_dcm2niix(tmp_path):
    save_datasets(make_t2_datasets(), tmp_path / "series")
    volume, oracle = open_t2(tmp_path / "series"), run_dcm2niix(tmp_path / "series", tmp_path)
    assert np.array_equal(volume.affine, oracle.affine)
    assert np.array_equal(volume.read_values(), oracle.dataobj)


def test_real_enhanced_file_matches_dcm2niix(originals, tmp_path):
    (case,) = find_studies(originals / "dicom_enhanced").cases
    assert (case.id, list(case.sequences)) == ("XA30_20220711", ["t1"])
    volume, oracle = (
        case.sequences["t1"].open(),
        run_dcm2niix(originals / "dicom_enhanced", tmp_path),
    )
    assert np.allclose(volume.affine, oracle.affine, atol=1e-4)
    assert np.array_equal(volume.read_values(), oracle.dataobj)


@pytest.mark.parametrize("number", [None, 1])
def test_instance_numbers_are_ignored(tmp_path, number):
    for index, dataset in enumerate(datasets := make_t2_datasets()):
        dataset.InstanceNumber, dataset.AcquisitionNumber = number, index % 2
    save_datasets(datasets, tmp_path)
    assert_same_volume(open_t2(tmp_path))


def test_rounded_positions_do_not_accumulate_error(tmp_path):
    affine = IMAGE.affine @ np.diag([1, 1, 0.305, 1])
    image = nib.Nifti1Image(np.tile(VOXELS, 9), affine)
    for dataset in (datasets := make_t2_datasets(image)):
        dataset.ImagePositionPatient = [f"{value:.2f}" for value in dataset.ImagePositionPatient]
    save_datasets(datasets, tmp_path)
    assert_same_volume(open_t2(tmp_path), image)


def test_duplicates_and_files_without_preamble(tmp_path):
    datasets = make_t2_datasets()
    paths = save_datasets(datasets, tmp_path)
    shutil.copy(paths[3], tmp_path / "copy.dcm")
    (tmp_path / "A first attempt").write_bytes(paths[4].read_bytes()[:-99])
    datasets[5].SOPInstanceUID = uid.generate_uid(entropy_srcs=["sent again"])
    save_datasets(datasets[5:6], tmp_path)
    paths[6].write_bytes(paths[6].read_bytes()[132:])
    del datasets[7].file_meta
    datasets[7].save_as(paths[7], implicit_vr=True)
    assert_same_volume(open_t2(tmp_path))


@pytest.mark.parametrize("multi_frame", [False, True])
def test_long_echo_of_dual_echo_is_t2(tmp_path, multi_frame):
    short = make_t2_datasets(nib.Nifti1Image(VOXELS // 2, IMAGE.affine), EchoTime=15)
    both = [dataset for pair in zip(short, make_t2_datasets(), strict=True) for dataset in pair]
    save_datasets([make_enhanced_dataset(both)] if multi_frame else both, tmp_path)
    assert_same_volume(open_t2(tmp_path))
    assert_same_volume(DicomReader().resolve_part(tmp_path, "3").open())
    assert "proton density" in find_studies(tmp_path).passed_over[0][1]


def rotate_slice(datasets):
    datasets[4].ImageOrientationPatient = [0, 1, 0, 0, 0, -1]


def rotate_half_of_slices(datasets):
    for dataset in datasets[4:]:
        dataset.ImageOrientationPatient = [0, 1, 0, 0, 0, -1]


def repeat_position(datasets):
    datasets.append(deepcopy(datasets[0]))
    datasets[-1].InstanceNumber, datasets[-1].SOPInstanceUID = 10, "1.2.3"


@pytest.mark.parametrize(
    ("corrupt", "reason"),
    [
        (lambda datasets: datasets.pop(4), "lacks a slice"),
        (rotate_slice, "lacks a slice"),
        (rotate_half_of_slices, "more than one orientation"),
        (repeat_position, "several images at one position"),
        (lambda datasets: datasets[2].pop("ImagePositionPatient"), "lacks a slice's position"),
        (lambda datasets: datasets[2].pop("PixelData"), "truncated"),
        (lambda datasets: [d.update({"Rows": 9000, "Columns": 9000}) for d in datasets], "limit"),
    ],
)
def test_invalid_series_reports_reason(tmp_path, corrupt, reason):
    corrupt(datasets := make_t2_datasets())
    save_datasets(datasets + make_slice_datasets(IMAGE, PROTOCOLS["flair"]), tmp_path)
    (case,) = find_studies(tmp_path).cases
    assert list(case.sequences) == ["flair"]
    assert reason in case.warnings[0]
    with pytest.raises(CaseError, match=reason):
        DicomReader().resolve_part(tmp_path, "3").open()


def test_file_truncated_at_any_byte_invalidates_series(tmp_path):
    path = save_datasets(make_t2_datasets(), tmp_path)[4]
    content = path.read_bytes()
    for size in range(0, 1200, 53):
        path.write_bytes(content[:size])
        (case,) = find_studies(tmp_path).cases
        assert case.error and not case.sequences


def test_source_serialises_and_hashes_content(tmp_path, monkeypatch):
    save_datasets(make_t2_datasets(), tmp_path / "first")
    save_datasets(make_t2_datasets(ImageComments="exported again"), tmp_path / "again")
    save_datasets(make_t2_datasets(nib.Nifti1Image(VOXELS + 1, IMAGE.affine)), tmp_path / "other")
    first, reexported, other = (
        DicomReader().resolve_part(tmp_path / name, "3") for name in ("first", "again", "other")
    )
    assert first.digest() == reexported.digest() != other.digest()
    for copy in (pickle.loads(pickle.dumps(first)), source_from_entry(first.entry())):
        assert copy == first and copy.digest() == first.digest()
        assert_same_volume(copy.open())

    first.open()
    monkeypatch.setattr(decoding, "decode_stack", None)
    assert_same_volume(first.open())
    shutil.rmtree(tmp_path / "first")
    with pytest.raises(CaseError, match="no longer at its location"):
        source_from_entry(first.entry()).open()
