"""`--save-prepared` writes the mask on the grid of the prepared sequences."""

import nibabel as nib
import numpy as np
import pytest
from nibabel.processing import resample_from_to

import zoo
from zoo.datasets.discovery import find_cases
from zoo_core.names import SEQUENCES
from zoo_core.testing.phantom import make_phantom_images


@pytest.mark.parametrize("spacing", [(1, 1, 1), (-1, -1, 1), (0.87, -1.31, 2.43)])
def test_prepared_mask_matches_the_mask_and_follows_edits(stub_model, tmp_path, spacing):
    affine = nib.affines.from_matvec(np.diag(spacing)[[1, 0, 2]], [7, -30, 4])
    images, out = make_phantom_images(shape=(34, 40, 30)), tmp_path / "out"
    (tmp_path / "p0").mkdir()
    for name in SEQUENCES:
        nib.Nifti1Image(images[name].dataobj, affine).to_filename(tmp_path / f"p0/{name}.nii")
    options = {"model": stub_model.StubModel(), "check_content": False, "save_prepared": True}
    assert not zoo.segment(tmp_path / "p0", out, **options).failures
    mask_path, prepared_path = out / "p0.nii.gz", out / "prepared/p0/p0_prediction.nii.gz"
    flair = nib.load(out / "prepared/p0/p0_flair.nii.gz")

    def assert_masks_agree(expected_labels):
        prepared = nib.load(prepared_path)
        assert prepared.shape == flair.shape and np.array_equal(prepared.affine, flair.affine)
        assert prepared.get_data_dtype() == np.uint8
        assert np.unique(prepared.dataobj).tolist() == expected_labels
        expected = resample_from_to(nib.load(mask_path), flair, order=0)
        assert np.array_equal(prepared.dataobj, expected.dataobj) and np.any(expected.dataobj)

    assert_masks_agree([0, 2, 4])
    prepared_path.unlink()  # as in an output directory of an earlier release
    assert "1 already done" in str(zoo.segment(tmp_path / "p0", out, **options))
    mask = nib.load(mask_path)
    edited = np.where(mask.get_fdata() > 0, 2, 0).astype(np.uint8)
    nib.Nifti1Image(edited, mask.affine).to_filename(mask_path)
    assert not zoo.measure(out).failures
    assert_masks_agree([0, 2])

    (case,) = find_cases([out / "prepared/p0"])
    assert (case.error, case.reference, case.brain_mask) == (None, None, None)
    assert case.sequences.keys() == set(SEQUENCES)
