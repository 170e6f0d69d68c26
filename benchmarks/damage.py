"""Degradations of a clean 1 mm case. Each maps images by sequence name to degraded images."""

from collections.abc import Callable
from functools import partial

import nibabel as nib
import numpy as np
from scipy import ndimage

type Images = dict[str, nib.Nifti1Image]
type Degradation = Callable[[Images, np.ndarray, np.random.Generator], Images]


def transform_voxels(
    images: Images, transform: Callable[[np.ndarray], np.ndarray], only: str | None = None
) -> Images:
    """Apply `transform` to a copy of each image's voxels, or of the sequence `only`."""
    return images | {
        name: nib.Nifti1Image(transform(image.get_fdata(dtype="f4").copy()), image.affine)
        for name, image in images.items()
        if only in (None, name)
    }


def add_outliers(images: Images, tumour: np.ndarray, rng: np.random.Generator) -> Images:
    """Set 20 brain voxels of each sequence to 100 times its maximum."""

    def add_spikes(voxels: np.ndarray) -> np.ndarray:
        voxels[*rng.choice(np.argwhere(voxels), 20).T] = 100 * voxels.max()
        return voxels

    return transform_voxels(images, add_spikes)


def thicken_slices(images: Images, tumour: np.ndarray, rng: np.random.Generator) -> Images:
    """Average each five axial slices into one."""
    thick_to_thin = nib.affines.from_matvec(np.diag([1, 1, 5]), [0, 0, 2])
    thick_images = {}
    for name, image in images.items():
        voxels = image.get_fdata(dtype="f4")
        slabs = voxels[..., : voxels.shape[2] // 5 * 5].reshape(*voxels.shape[:2], -1, 5)
        brain_count = np.count_nonzero(slabs, axis=-1)
        means = np.where(brain_count > 2, slabs.sum(-1) / np.maximum(brain_count, 1), 0)
        thick_images[name] = nib.Nifti1Image(means.astype("f4"), image.affine @ thick_to_thin)
    return thick_images


def add_noise(images: Images, tumour: np.ndarray, rng: np.random.Generator) -> Images:
    """Add Gaussian noise of a quarter of the brain's standard deviation."""

    def add_to_brain(voxels: np.ndarray) -> np.ndarray:
        brain = voxels != 0
        voxels[brain] += rng.normal(0, 0.25 * voxels[brain].std(), brain.sum())
        return voxels

    return transform_voxels(images, add_to_brain)


def add_bias_field(images: Images, tumour: np.ndarray, rng: np.random.Generator) -> Images:
    """Multiply by a linear field of ±30% over 160 mm, in a random direction."""

    def multiply_by_field(voxels: np.ndarray) -> np.ndarray:
        direction = rng.normal(size=3)
        direction /= np.linalg.norm(direction)
        axes = np.ogrid[*(slice(-side // 2, -side // 2 + side) for side in voxels.shape)]
        position = sum(map(np.multiply, axes, direction, strict=True))
        return voxels * np.clip(1 + 0.3 * position / 80, 0.5, None).astype("f4")

    return transform_voxels(images, multiply_by_field)


def shift_t1ce(images: Images, tumour: np.ndarray, rng: np.random.Generator, mm: int) -> Images:
    """Translate the T1ce by `mm` along its second axis."""
    return transform_voxels(images, lambda voxels: np.roll(voxels, mm, axis=1), "t1ce")


def truncate_t1ce(images: Images, tumour: np.ndarray, rng: np.random.Generator) -> Images:
    """End the T1ce in the middle of the tumour, keeping the larger part of the brain."""

    def erase_smaller_part(voxels: np.ndarray) -> np.ndarray:
        index = int(ndimage.center_of_mass(tumour)[2])
        min(voxels[..., :index], voxels[..., index:], key=np.count_nonzero)[:] = 0
        return voxels

    return transform_voxels(images, erase_smaller_part, "t1ce")


DEGRADATIONS: dict[str, Degradation] = {
    "outliers": add_outliers,
    "thick-slices": thicken_slices,
    "noise": add_noise,
    "bias": add_bias_field,
    "shift-2": partial(shift_t1ce, mm=2),
    "shift-4": partial(shift_t1ce, mm=4),
    "short-t1ce": truncate_t1ce,
}
