"""Fixtures that write small phantom scans, or empty files with given names."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from zoo.datasets.discovery import resolve_single_case
from zoo.preprocessing.scan import read_scan
from zoo_core.errors import CaseError
from zoo_core.images.labels import decode_labels, encode
from zoo_core.names import SEQUENCES
from zoo_core.testing.phantom import make_phantom_images


class ScanFactory:
    """One phantom: `data` by sequence, its `labels` as in BraTS 2021, and `expected_scan`."""

    def __init__(self):
        images = make_phantom_images(shape=(34, 40, 30))
        self.affine = images["t1"].affine
        self.data = {name: np.asarray(images[name].dataobj) for name in SEQUENCES}
        self.labels = np.asarray(images["seg"].dataobj)
        self.regions = decode_labels(self.labels, "brats2021")
        self.expected_scan = self.read_scan(self.make_images())

    def make_image(self, data, affine=None):
        return nib.Nifti1Image(data, self.affine if affine is None else affine, dtype=data.dtype)

    def make_images(self, change=lambda data: data, affine=None):
        return {name: self.make_image(change(data), affine) for name, data in self.data.items()}

    def save(self, path, content, convention="brats2021"):
        """Write `content`: a sequence name, "seg", an array or an image."""
        if isinstance(content, str):
            content = encode(self.regions, convention) if content == "seg" else self.data[content]
        path.parent.mkdir(parents=True, exist_ok=True)
        nib.save(self.make_image(content) if isinstance(content, np.ndarray) else content, path)
        return path

    def write_case(
        self, directory, pattern="{}.nii.gz", words="t1 t1ce t2 flair", convention="brats2021"
    ):
        """Save the sequences, and then a mask if there is a fifth word."""
        return {
            name: self.save(Path(directory) / pattern.format(word), name, convention)
            for name, word in zip((*SEQUENCES, "seg"), words.split(), strict=False)
        }

    def read_scan(self, images, **options):
        return read_scan(resolve_single_case(**images), **options)

    def assert_matches_expected(self, scan):
        assert list(scan.volumes) == list(SEQUENCES)
        for name in SEQUENCES:
            np.testing.assert_array_equal(scan.volumes[name], self.expected_scan.volumes[name])
            np.testing.assert_array_equal(
                scan.foreground[name], self.expected_scan.foreground[name]
            )

    @staticmethod
    def get_error_message(action, *arguments, **options):
        with pytest.raises(CaseError) as caught:
            action(*arguments, **options)
        assert "\n" not in str(caught.value)
        return str(caught.value)


@pytest.fixture(scope="session")
def scan_factory():
    return ScanFactory()


@pytest.fixture
def make_empty_images(tmp_path):
    """Return a function that creates empty images from lines such as "p1/{} t1 flair"."""

    def make_images(*lines):
        for pattern, *names in map(str.split, lines):
            for name in names or [""]:
                path = tmp_path / f"{pattern.format(name)}.nii.gz"
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch()
        return tmp_path

    return make_images
