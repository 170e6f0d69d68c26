"""The clinical plugin's registration and brain extraction."""

import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import zoo
from zoo.datasets.discovery import resolve_single_case
from zoo.preprocessing.planning import compute_mean_displacement
from zoo.preprocessing.scan import read_scan
from zoo_clinical.preprocessing.brain_extraction import WEIGHTS_DIRECTORY, NetworkExtraction
from zoo_clinical.preprocessing.registration import RigidRegistration
from zoo_core.checkpoints.sources import fetch
from zoo_core.errors import CaseError
from zoo_core.images.overlap import compute_dice
from zoo_core.images.placed import Placed
from zoo_core.names import SEQUENCES
from zoo_core.scans.preparers import View
from zoo_core.testing.phantom import SMALL_SHAPE, make_phantom_images, write_phantom


@pytest.fixture(scope="module")
def images():
    return make_phantom_images(shape=SMALL_SHAPE)


def make_view(image, motion=None):
    """Return a miniature phantom `image` scaled to life size and moved by the 4×4 `motion`."""
    placed = Placed.from_grid(image.get_fdata(dtype=np.float32), image)
    placed = placed.apply_transform(np.diag([3.4, 3.4, 3.4, 1]))
    if motion is not None:
        placed = placed.apply_transform(motion)
    return View(placed, Placed(placed.values > 0, placed.affine).downsample(4))


def make_motion(degrees, shift):
    rotation, centre = Rotation.from_rotvec(degrees, degrees=True).as_matrix(), (-80, 95, 68)
    return nib.affines.from_matvec(rotation, centre - rotation @ centre + shift)


@settings(max_examples=4, derandomize=True, deadline=None, phases=[Phase.generate])
@given(st.tuples(*[st.floats(-6, 6)] * 3), st.tuples(*[st.floats(-60, 60)] * 3))
def test_registration_recovers_rigid_motion_within_1_mm(images, degrees, shift):
    motion, fixed = make_motion(degrees, shift), make_view(images["t1ce"])
    actual = RigidRegistration()(fixed, make_view(images["t2"], motion))
    assert compute_mean_displacement(actual, motion, fixed.brain.get_points_mm()) < 1


def test_registration_does_not_depend_on_the_thread_count(images):
    pair = make_view(images["t1"]), make_view(images["flair"], make_motion((3, 4, -5), (6, 0, -9)))
    default_thread_count, fits = sitk.ProcessObject.GetGlobalDefaultNumberOfThreads(), []
    for thread_count in (1, 5):
        sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(thread_count)
        fits.append(RigidRegistration()(*pair))
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(default_thread_count)
    np.testing.assert_array_equal(*fits)


def test_mirrored_sequence_is_rejected_after_registration(images):
    mirrored = nib.Nifti1Image(np.asarray(images["t2"].dataobj)[::-1][1:], images["t2"].affine)
    with pytest.raises(CaseError, match="even once registered"):
        read_scan(
            resolve_single_case(**{name: images[name] for name in SEQUENCES} | {"t2": mirrored})
        )


def test_extraction_keeps_brain_and_tumour_in_every_sequence():
    head = make_phantom_images(shape=(60, 68, 56), skull=True)
    # Without a skull, the same brain needs a smaller array.
    expected = make_phantom_images(shape=(54, 60, 50))["t1"].get_fdata() > 0
    tumour = head["seg"].get_fdata() > 0
    for name in SEQUENCES:
        image = Placed(head[name].get_fdata(dtype=np.float32), np.diag([2.9] * 3 + [1]))
        actual = NetworkExtraction()(image).resample_to(image) > 0.4
        assert compute_dice(actual, np.pad(expected, [(3, 3), (4, 4), (3, 3)])) > 0.92
        assert actual[tumour].mean() > 0.98


def test_extractor_checkpoint_is_small_and_not_listed_as_a_model():
    config = fetch(WEIGHTS_DIRECTORY).config
    assert config.about.outlines == "the brain" and config.name not in zoo.list_models()
    assert sum(path.stat().st_size for path in WEIGHTS_DIRECTORY.iterdir()) < 3e6


def test_preprocessed_case_imports_neither_torch_nor_itk(tmp_path):
    code = (
        "import sys; from zoo.datasets.discovery import resolve_single_case;"
        "from zoo.preprocessing.scan import read_scan;"
        "read_scan(resolve_single_case(sys.argv[1]));"
        "assert not {'torch', 'SimpleITK'} & set(sys.modules)"
    )
    subprocess.run(
        [sys.executable, "-c", code, write_phantom(tmp_path, shape=SMALL_SHAPE)], check=True
    )
