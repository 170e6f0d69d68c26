"""Detection of a tumour at which all sequences end."""

import numpy as np
import pytest

from zoo_core.testing.phantom import SMALL_SHAPE, make_phantom_images

pytestmark = pytest.mark.usefixtures("no_preparers")


@pytest.fixture(scope="module")
def arrays():
    images = make_phantom_images(shape=SMALL_SHAPE)
    return {name: np.asarray(image.dataobj) for name, image in images.items()}


@pytest.fixture
def detect_truncation(scan_factory, arrays):
    """Return a function that applies `transform` to the phantom and tests its tumour."""

    def detect(transform):
        images = {name: scan_factory.make_image(transform(data)) for name, data in arrays.items()}
        tumour = np.asarray(images.pop("seg").dataobj) > 0
        assert tumour.any()
        scan = scan_factory.read_scan(images)
        return scan.is_tumour_truncated(scan.geometry.to_model_grid(tumour))

    return detect


def test_array_that_ends_in_the_tumour_is_truncated(detect_truncation, arrays):
    centre = np.argwhere(arrays["seg"]).mean(0).astype(int)
    assert detect_truncation(lambda data: data[:, :, : centre[2]])
    assert detect_truncation(lambda data: data[:, centre[1] :])


@pytest.mark.parametrize("normal", [(0, 0, 1), (-1, 0, 0), (0.2, -0.4, 1), (-0.5, -0.5, 1)])
def test_cut_padded_with_background_is_truncated(detect_truncation, arrays, normal):
    centre = np.argwhere(arrays["seg"]).mean(0)
    scanned = (np.moveaxis(np.indices(SMALL_SHAPE), 0, -1) - centre) @ normal < 0
    assert detect_truncation(lambda data: data * scanned)


def test_whole_brain_and_cut_far_from_the_tumour_are_not_truncated(detect_truncation):
    assert detect_truncation(lambda data: data) is False
    assert detect_truncation(lambda data: data[:, :, 12:]) is False


def test_tumour_at_the_natural_surface_is_not_truncated(scan_factory):
    scan = scan_factory.expected_scan
    assert scan.is_tumour_truncated(scan.brain) is False
    assert scan.is_tumour_truncated(np.zeros_like(scan.brain)) is False
