"""A fully synthetic MRI phantom: an asymmetric brain with a ring-enhancing tumour."""

import json
import re
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

from zoo_core.cases.datasets import DATASETS
from zoo_core.images.resampling import resample
from zoo_core.names import SEQUENCES

FULL_SHAPE = (240, 240, 155)
SMALL_SHAPE = (48, 56, 40)

# Intensities in t1, t1ce, t2 and flair, relative to white matter.
TISSUES = {
    "white": (1.00, 1.00, 1.00, 1.00),
    "grey": (0.76, 0.83, 1.42, 1.24),
    "csf": (0.34, 0.42, 2.75, 0.42),
    "vessel": (0.66, 2.00, 1.10, 0.70),
    "oedema": (0.78, 0.82, 2.05, 1.95),
    "enhancing": (0.72, 1.90, 1.85, 1.75),
    "necrosis": (0.52, 0.56, 2.60, 1.50),
}
# The same for bone, marrow, bone, fat and skin, by their outer distance from the brain in mm.
LAYERS = {
    4: (0.15, 0.18, 0.25, 0.15),
    6: (0.70, 0.75, 0.80, 0.70),
    8: (0.15, 0.15, 0.15, 0.15),
    12: (1.70, 1.75, 2.00, 1.70),
    14: (0.80, 0.90, 0.90, 0.80),
}
LABELS = {"background": 0, "necrosis": 1, "oedema": 2, "enhancing": 4}
_MAX_BRAIN_SHAPE = (142, 176, 138)
_WHITE_MATTER = (800, 900, 450, 500)
_NOISE_STD = (0.025, 0.04, 0.05, 0.045)


def write_phantom(
    folder: str | Path,
    *,
    seed: int = 0,
    shape: tuple[int, int, int] = FULL_SHAPE,
    skull: bool = False,
    misaligned: str | None = None,
) -> Path:
    """Write four sequences and a reference mask in the BraTS 2021 layout, and return `folder`.

    Args:
        folder: The case directory. Its name is the case ID.
        seed: Determines the anatomy, the tumour and the noise.
        shape: The grid size in 1 mm voxels. A small grid holds a scaled-down brain.
        skull: Add bone, scalp and background noise.
        misaligned: A sequence to displace by about 9 mm and 7°, to simulate patient motion.
    """
    directory = Path(folder)
    directory.mkdir(parents=True, exist_ok=True)
    images = make_phantom_images(seed=seed, shape=shape, skull=skull, misaligned=misaligned)
    for name, image in images.items():
        nib.save(image, directory / f"{directory.name}_{name}.nii.gz")
    if not any(re.fullmatch(dataset.id, directory.name, re.IGNORECASE) for dataset in DATASETS):
        (directory / "dataset.json").write_text(json.dumps({"labels": LABELS}))
    return directory


def make_phantom_images(
    *,
    seed: int = 0,
    shape: tuple[int, int, int] = FULL_SHAPE,
    skull: bool = False,
    misaligned: str | None = None,
) -> dict[str, nib.Nifti1Image]:
    """Return the four sequences and "seg" by name, in LPS. See `write_phantom` for arguments."""
    rng = np.random.default_rng(seed)
    fill_fraction = 0.82 if skull else 0.92
    brain_shape = tuple(
        min(int(fill_fraction * size), limit)
        for size, limit in zip(shape, _MAX_BRAIN_SHAPE, strict=True)
    )
    brain, tissues = _make_anatomy(brain_shape, rng)
    tissue_indices = np.zeros(brain_shape, np.uint8)
    labels = np.zeros(brain_shape, np.uint8)
    for index, name in enumerate(TISSUES):
        tissue_indices[tissues[name]] = index
        labels[tissues[name] & brain] = LABELS.get(name, 0)

    arrays = {}
    tumour_texture = 0.07 * _make_field(brain_shape, 34, rng) * (labels > 0)
    for channel, name in enumerate(SEQUENCES):
        values = np.array([row[channel] for row in TISSUES.values()], np.float32)[tissue_indices]
        values = ndimage.gaussian_filter(values, max(0.45, min(brain_shape) / 150))
        bias_field = 1 + 0.025 * _make_field(brain_shape, 3, rng)
        values *= bias_field + 0.02 * _make_field(brain_shape, 40, rng) + tumour_texture
        values += _NOISE_STD[channel] * rng.standard_normal(brain_shape, np.float32)
        arrays[name] = (np.maximum(values * _WHITE_MATTER[channel], 1) * brain).astype(np.int16)
    arrays["seg"] = labels

    margins = [(extra // 2, (extra + 1) // 2) for extra in np.subtract(shape, brain_shape)]
    arrays = {name: np.pad(data, margins) for name, data in arrays.items()}
    if skull:
        _add_skull(arrays, min(brain_shape) / 127, rng)
    affine = nib.affines.from_matvec(np.diag([-1.0, -1.0, 1.0]), [0, shape[1] - 1, 0])
    affines = dict.fromkeys(arrays, affine)
    if misaligned:
        affines[misaligned] = affines[misaligned] @ _make_motion(shape)
    images = {name: nib.Nifti1Image(data, affines[name]) for name, data in arrays.items()}
    for name, image in images.items():
        image.set_qform(affines[name], "scanner")
        image.set_sform(affines[name], "scanner")
        image.header.set_xyzt_units("mm")
    return images


def _make_motion(shape: tuple[int, ...]) -> np.ndarray:
    """Return a 4×4 voxel transform: a rotation about the grid centre, and a translation."""
    rotation, centre = nib.eulerangles.euler2mat(*np.radians([5, -3, 4])), np.array(shape) / 2
    translation = centre - rotation @ centre + centre * (0.03, -0.05, 0.07)
    return nib.affines.from_matvec(rotation, translation)


def _add_skull(arrays: dict[str, np.ndarray], scale: float, rng: np.random.Generator) -> None:
    """Draw `LAYERS` around the brain in place, with their distances multiplied by `scale`."""
    brain = arrays["t1"] > 0
    # The distance map is smooth, so it is computed at half resolution.
    coarse = 2 * ndimage.distance_transform_edt(~brain[::2, ::2, ::2]).astype(np.float32)
    distance = resample(np.pad(coarse, (0, 1), "edge"), np.diag([0.5, 0.5, 0.5, 1]), brain.shape)
    layer = np.searchsorted(np.array(list(LAYERS)) * scale, distance).astype(np.uint8)
    for channel, name in enumerate(SEQUENCES):
        values = np.array([*(row[channel] for row in LAYERS.values()), 0], np.float32)[layer]
        values += 2 * _NOISE_STD[channel] * rng.random(brain.shape, np.float32) * (0.3 + values)
        np.copyto(arrays[name], values * _WHITE_MATTER[channel], "unsafe", where=~brain)


def _make_field(shape: tuple[int, ...], cells: int, rng: np.random.Generator) -> np.ndarray:
    """Return smooth noise of unit variance, interpolated from a grid of `cells`³ samples."""
    field = rng.standard_normal((cells,) * 3, np.float32)
    for size in shape:
        distance = np.linspace(0, cells - 1, size)[:, None] - np.arange(cells)
        field = np.tensordot(field, np.exp(-(distance**2)).astype(np.float32), (0, 1))
    return field / field.std()


def _make_anatomy(
    shape: tuple[int, ...], rng: np.random.Generator
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the brain mask and a mask per tissue. Later tissues overwrite earlier ones."""
    x, y, z = np.meshgrid(
        *(np.linspace(-1, 1, size, dtype=np.float32) for size in shape), indexing="ij", sparse=True
    )

    def compute_radius(
        centre: tuple[float, ...], size: tuple[float, ...], height: np.ndarray = z
    ) -> np.ndarray:
        """Return the distance from an ellipsoid's centre, which is 1 on its surface."""
        squares = (((a - c) / s) ** 2 for a, c, s in zip((x, y, height), centre, size, strict=True))
        return np.sqrt(np.asarray(sum(squares)))

    # The cerebrum narrows anteriorly, and the cerebellum is posterior and inferior to it.
    cerebrum = np.sqrt((x / (0.94 + 0.09 * y)) ** 2 + (y / 0.97) ** 2 + ((z - 0.16) / 0.81) ** 2)
    outline = np.minimum(cerebrum, compute_radius((0, 0.36, -0.52), (0.68, 0.5, 0.45)))
    outline = outline + 0.012 * _make_field(shape, 7, rng)

    # Sulci are the zero crossings of a smooth field, and cortex surrounds them.
    folds = np.abs(_make_field(shape, 19, rng))
    depth = np.clip((outline - 0.55) / 0.3, 0, 1)
    fissure = np.abs(x - 0.02 * y) + 0.2 * (compute_radius((0, 0, 0.05), (9, 0.48, 0.33)) < 1)
    arched_z = z + 0.9 * y**2
    ventricles = np.minimum(
        compute_radius((0.14, 0.02, 0.22), (0.1, 0.42, 0.12), arched_z),
        compute_radius((-0.13, 0.0, 0.22), (0.08, 0.38, 0.1), arched_z),
    )
    nuclei = np.minimum(
        *(compute_radius((s, -0.02, -0.06), (0.15, 0.22, 0.15)) for s in (-0.24, 0.24))
    )
    csf = (folds < 0.17 * depth**2) | (outline > 0.98) | (fissure < 0.016)

    centre = tuple(np.array([-0.44, -0.2, 0.3]) + rng.uniform(-0.06, 0.06, 3))
    size = tuple(np.array([0.25, 0.22, 0.25]) * rng.uniform(0.9, 1.1, 3))
    core = compute_radius(centre, size) + 0.08 * _make_field(shape, 12, rng)
    oedema = compute_radius((centre[0] + 0.03, centre[1] + 0.08, centre[2]), size)
    return outline < 1, {
        "white": outline < 1,
        "grey": (folds < 0.75 * depth) | (outline > 0.93) | (fissure < 0.06) | (nuclei < 1),
        "csf": csf | (ventricles < 1),
        "vessel": csf & (outline > 0.8) & (np.abs(_make_field(shape, 14, rng)) < 0.16),
        "oedema": (oedema + 0.17 * _make_field(shape, 13, rng) < 1.6) & (outline < 0.95),
        "enhancing": core < 1,
        "necrosis": core + 0.08 * _make_field(shape, 22, rng) < 0.68,
    }
