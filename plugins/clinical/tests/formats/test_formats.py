"""NRRD, MetaImage, Analyze, two-file NIfTI and MGZ read like the equivalent NIfTI."""

import gzip

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from zoo.datasets.discovery import find_cases
from zoo_core.errors import CaseError
from zoo_core.images.sources import FileSource, open_volume

EXTENSIONS = [".nrrd", ".nhdr", ".mha", ".mhd", ".hdr", ".hdr.gz", ".mgz", ".mgh"]
VOXELS = np.random.default_rng(0).integers(0, 900, (12, 10, 8)).astype(np.int16)
ROTATION = Rotation.from_euler("xyz", [10, 100, -20], degrees=True).as_matrix()
IMAGE = nib.Nifti1Image(VOXELS, nib.affines.from_matvec(ROTATION * [-0.9, 1.1, 3], [20, 30, -7]))


def save_image(image, path):
    if path.name.endswith((".hdr", ".hdr.gz", ".mgz", ".mgh")):
        image_class = nib.Nifti1Pair if ".hdr" in path.name else nib.MGHImage
        nib.save(image_class(np.asarray(image.dataobj), image.affine), path)
    else:
        nib.save(image, nifti := path.with_name("converted.nii"))
        sitk.WriteImage(
            sitk.ReadImage(nifti), path, useCompression=path.suffix in (".nhdr", ".mha")
        )
        nifti.unlink()
    return path


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_format_round_trip(tmp_path, extension):
    source = FileSource(save_image(IMAGE, tmp_path / f"a scan{extension}"))
    volume = source.open()
    assert np.array_equal(volume.read_values(), VOXELS) and not volume.warnings
    np.testing.assert_allclose(volume.affine, IMAGE.affine, atol=1e-4)
    assert set(source.files()) == set(tmp_path.iterdir())

    before, data = source.digest(), source.files()[-1]
    data.write_bytes(data.read_bytes()[:-200])
    assert source.digest() != before
    with pytest.raises(CaseError, match=r"a scan.* cannot be read"):
        source.open().read_values()
    data.write_bytes(b"")
    with pytest.raises(CaseError, match=r"a scan.* cannot be read"):
        source.open().read_values()
    data.unlink()
    with pytest.raises(CaseError, match=r"does not exist|only a header"):
        source.open()


def test_discovery_finds_cases_in_every_format(tmp_path):
    for extension in EXTENSIONS:
        (directory := tmp_path / f"p{EXTENSIONS.index(extension)}").mkdir()
        for name in ("t1", "t1ce", "t2", "flair", "seg"):
            save_image(IMAGE, directory / f"{name}{extension}")
    cases = find_cases(tmp_path)
    assert [(len(case.sequences), case.error) for case in cases] == [(4, None)] * len(EXTENSIONS)
    assert all(case.reference for case in cases)


def test_scaling_is_applied(tmp_path):
    for image_class in (nib.Nifti1Pair, nib.Spm2AnalyzeImage):
        image = image_class(VOXELS / 7, IMAGE.affine)
        image.set_data_dtype(np.int16)
        image.to_filename(tmp_path / "t1.hdr")
        np.testing.assert_allclose(
            open_volume(tmp_path / "t1.hdr").read_values(), VOXELS / 7, atol=0.01
        )


def test_headers_without_axes_leave_left_and_right_unknown(tmp_path):
    nib.AnalyzeImage(VOXELS, np.diag([1, 2, 3, 1])).to_filename(tmp_path / "t1.hdr")
    raw = VOXELS.tobytes(order="F")
    nrrd = "NRRD0004\ntype: short\ndimension: 3\nsizes: 12 10 8\nspacings: 1 2 3\nendian: little\n"
    (tmp_path / "t1.nrrd").write_bytes(f"{nrrd}encoding: raw\n\n".encode() + raw)
    meta = "NDims = 3\nDimSize = 12 10 8\nElementSpacing = 1 2 3\nElementType = MET_SHORT\n"
    (tmp_path / "t1.MHA").write_bytes(f"{meta}ElementDataFile = LOCAL\n".encode() + raw)
    for name in ("t1.hdr", "t1.nrrd", "t1.MHA"):
        volume = open_volume(tmp_path / name)
        assert "left and right are unknown" in volume.warnings[0]
        assert np.array_equal(volume.read_values(), VOXELS)
        assert nib.affines.voxel_sizes(volume.affine).tolist() == [1, 2, 3]


def test_oversized_file_is_rejected_from_header(tmp_path):
    nrrd = (
        "NRRD0004\ntype: short\ndimension: 3\nsizes: 40000 900 900\nendian: little\nencoding: raw\n"
    )
    (tmp_path / "a.nrrd").write_text(f"{nrrd}\n")
    (tmp_path / "a.seg.nrrd").write_text(f"{nrrd}Segment0_ID:=1\n\n")
    meta = "NDims = 3\nDimSize = 900 900 900\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"
    (tmp_path / "a.mha").write_text(meta)
    for name, header in (("a.hdr", nib.AnalyzeHeader()), ("a.mgz", nib.MGHImage.header_class())):
        header.set_data_shape((900, 900, 900))
        (tmp_path / name).write_bytes(header.binaryblock)
    (tmp_path / "a.mgz").write_bytes(gzip.compress((tmp_path / "a.mgz").read_bytes()))
    paths = list(tmp_path.iterdir())
    (tmp_path / "a.img").touch()
    for path in paths:
        with pytest.raises(CaseError, match="over the limit"):
            open_volume(path)


def test_multi_volume_file_is_rejected(tmp_path):
    sitk.WriteImage(sitk.Image([9, 9, 9], sitk.sitkVectorUInt8, 3), tmp_path / "t1.nrrd")
    with pytest.raises(CaseError, match="3 volumes"):
        open_volume(tmp_path / "t1.nrrd")
