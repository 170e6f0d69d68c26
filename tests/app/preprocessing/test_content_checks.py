"""Quality control's answers "none of the four", "no head" and "no contrast", and size limits.

The wrong images here are built by other formulas than those that the classifier was fitted on.
"""

import tracemalloc

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

from zoo.datasets.discovery import find_cases
from zoo.preprocessing.quality_control.head import is_brain_too_small
from zoo.preprocessing.scan import UNENHANCED_T1CE, read_scan
from zoo_core.errors import CaseError
from zoo_core.names import SEQUENCES, regions_shown
from zoo_core.testing.phantom import SMALL_SHAPE, TISSUES, make_phantom_images

pytestmark = pytest.mark.usefixtures("no_preparers")

# White matter, grey matter, CSF, vessel, oedema, enhancing tumour and necrosis, as in `TISSUES`.
MODALITY_INTENSITIES = {
    "dwi": (300, 390, 70, 200, 290, 420, 150),
    "adc": (730, 850, 3000, 900, 1450, 1100, 2300),
    "swi": (500, 510, 430, 90, 520, 380, 450),
    "ct": (28, 38, 7, 45, 20, 36, 17),
}


def add_noise(data, relative_sigma=0.04):
    noise = np.random.default_rng(0).normal(0, relative_sigma * data[data > 0].mean(), data.shape)
    return (np.maximum(data + noise, 1) * (data > 0)).astype(np.float32)


@pytest.fixture(scope="module")
def arrays():
    images = make_phantom_images(shape=SMALL_SHAPE)
    return {name: np.asarray(images[name].dataobj) for name in SEQUENCES}


@pytest.fixture
def read_arrays(scan_factory):
    def read(arrays, affine=None, **options):
        images = {name: scan_factory.make_image(data, affine) for name, data in arrays.items()}
        return scan_factory.read_scan(images, **{"accepts": [set(arrays)]} | options)

    return read


def paint_modality(arrays, modality):
    """Label each voxel with its nearest tissue, and give it that tissue's intensity."""
    brain = arrays["t1"] > 0
    voxels = np.stack([arrays[name] for name in SEQUENCES], axis=-1) / (800, 900, 450, 500)
    distances = np.linalg.norm(voxels[..., None, :] - np.array(list(TISSUES.values())), axis=-1)
    image = np.array(MODALITY_INTENSITIES[modality], float)[distances.argmin(axis=-1)]
    return add_noise(ndimage.gaussian_filter(image, 0.5) * brain)


@pytest.mark.parametrize(
    ("modality", "given_as"),
    [("dwi", "flair"), ("adc", "flair"), ("ct", "t1ce"), ("swi", "t2"), ("dwi", "t1")],
)
def test_other_modality_is_none_of_the_four(read_arrays, arrays, modality, given_as):
    wrong = arrays | {given_as: paint_modality(arrays, modality)}
    with pytest.raises(CaseError, match=f"given as {given_as}, .* none of the four"):
        read_arrays(wrong)
    assert given_as in read_arrays(wrong, check_content=False).volumes


def test_uniform_sphere_is_none_of_the_four(read_arrays):
    sphere = np.linalg.norm(np.indices((32, 32, 32)) - 15.5, axis=0) < 14
    with pytest.raises(CaseError, match="test object or noise"):
        read_arrays({"flair": add_noise(500.0 * sphere)}, np.diag([4, 4, 4, 1]))


@pytest.mark.parametrize(
    ("spot_count", "sigma", "name"), [(60, (1, 1, 0), "t1ce"), (8, 0.8, "flair"), (1, 1, "t2")]
)
def test_bright_spots_are_no_head(read_arrays, spot_count, sigma, name):
    rng, spots = np.random.default_rng(0), np.zeros((64, 64, 32))
    spots[tuple(rng.integers(0, spots.shape, (spot_count, 3)).T)] = rng.uniform(100, 900)
    with pytest.raises(CaseError, match="no head"):
        read_arrays({name: ndimage.gaussian_filter(spots, sigma).astype(np.int16)})


@pytest.mark.parametrize(
    "make_t1ce",
    [
        add_noise,
        lambda t1: add_noise(t1**1.2 * np.linspace(0.8, 1.2, t1.shape[2]), 0.02),
        lambda t1: (
            add_noise(np.where(np.roll(t1, 1, 0), 0.7 * t1 + 0.3 * np.roll(t1, 1, 0), t1))
            * (t1 > 0)
        ),
    ],
    ids=["noise", "other contrast and bias field", "subvoxel shift"],
)
def test_unenhanced_t1ce_is_dropped_with_the_reason(read_arrays, arrays, make_t1ce):
    failed = arrays | {"t1ce": make_t1ce(arrays["t1"])}
    accepts = [set(SEQUENCES), {"t1", "t2", "flair"}]
    scan = read_arrays(failed, accepts=accepts)
    assert list(scan.volumes) == ["t1", "t2", "flair"] and regions_shown(scan.volumes) == ("wt",)
    assert scan.dropped_sequences == {"t1ce": UNENHANCED_T1CE}
    assert scan.warnings == [UNENHANCED_T1CE]
    assert "t1ce" in read_arrays(failed, accepts=accepts, check_content=False).volumes


def test_unenhanced_t1ce_serves_as_the_missing_t1(read_arrays, arrays):
    failed = {"t1ce": arrays["t1"], "t2": arrays["t2"], "flair": arrays["flair"]}
    scan = read_arrays(failed, accepts=[set(failed), {"t1", "t2", "flair"}, {"flair"}])
    assert list(scan.volumes) == ["t1", "t2", "flair"]
    np.testing.assert_array_equal(scan.geometry.to_input_grid(scan.volumes["t1"]), arrays["t1"])


def test_unenhanced_t1ce_is_an_error_for_a_model_that_needs_one(read_arrays, arrays):
    with pytest.raises(CaseError, match=r"No vessel enhances.*needs a T1ce"):
        read_arrays(arrays | {"t1ce": add_noise(arrays["t1"])})


def test_t1ce_is_kept_if_the_t1_enhances_too(read_arrays, arrays):
    scan = read_arrays(arrays | {"t1": add_noise(arrays["t1ce"])})
    assert "t1ce" in scan.volumes and not scan.dropped_sequences


@pytest.mark.parametrize(
    ("shape", "spacing_mm"), [((67, 67, 67), 14.9), ((60, 60, 40), 9), ((100, 100, 90), 4.5)]
)
def test_huge_foreground_is_rejected_before_it_is_resampled(read_arrays, shape, spacing_mm):
    data = np.random.default_rng(0).integers(1, 999, shape, np.int16)
    tracemalloc.start()
    with pytest.raises(CaseError, match="over the limit of 64 L"):
        read_arrays({"flair": data}, np.diag([spacing_mm] * 3 + [1]), check_content=False)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 50e6


def make_ellipsoid(shape):
    x, y, z = np.ix_(*(np.linspace(-1, 1, size) for size in shape))
    return x**2 + y**2 + z**2 < 1


def test_brain_with_a_wrong_voxel_size_is_too_small_but_a_slab_is_not():
    for shape in [(70, 85, 70), (47, 57, 47), (140, 170, 28)]:
        assert is_brain_too_small(make_ellipsoid(shape))
    whole = make_ellipsoid((140, 170, 135))
    for brain in (whole, whole[:, :, :45], whole[:, :, 55:80]):
        assert not is_brain_too_small(brain)


@pytest.fixture
def real_arrays(originals_directory):
    (case,) = find_cases([originals_directory / "brats2021"])
    return {name: np.asarray(nib.load(path).dataobj) for name, path in case.sequences.items()}


@pytest.mark.parametrize("strides", [(2, 2, 2), (3, 3, 3), (1, 1, 3)])
def test_real_brain_with_an_identity_affine_is_rejected(read_arrays, real_arrays, strides):
    subsample = tuple(slice(None, None, stride) for stride in strides)
    for names in (SEQUENCES, ["flair"]):
        with pytest.raises(CaseError, match="Check the voxel size"):
            read_arrays({name: real_arrays[name][subsample] for name in names}, np.eye(4))


def test_real_case_passes_and_its_failed_injection_does_not(
    read_arrays, real_arrays, originals_directory
):
    assert not read_scan(*find_cases([originals_directory / "brats2021"])).warnings
    failed = real_arrays | {"t1ce": add_noise(real_arrays["t1"])}
    scan = read_arrays(failed, accepts=[set(SEQUENCES), {"t1", "t2", "flair"}])
    assert list(scan.dropped_sequences) == ["t1ce"]
