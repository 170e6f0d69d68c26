"""Write the training set of `zoo train brain-extractor`.

    python scripts/brain_training_set.py DATA HEAD_LABELS OUT
    zoo train brain-extractor OUT/train --val OUT/val --labels binary --no-check-content -o RUN

Each case is one image of a whole head, named as a FLAIR, with the brain as its mask. It has the
extractor's voxel size, but its header says 1 mm, so that the trainer does not resample it.
OUT/train/real has real heads. OUT/train/made has heads synthesised from label maps (for faces,
necks and other contrasts), heads with a BraTS brain inserted (for real T2 and high-grade tumours),
and heads with a simulated craniotomy.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

from zoo.datasets.label_conventions import find_labelled_cases
from zoo_clinical.preprocessing.brain_extraction import VOXEL_MM
from zoo_core.cases import Case
from zoo_core.images.geometry import compute_bounding_box
from zoo_core.images.placed import Placed
from zoo_core.images.resampling import resample

Head = tuple[np.ndarray, np.ndarray]  # an image, and the fraction of each voxel that is brain

CONTRASTS = ("t1", "t1ce", "t2", "flair")
# A tissue's labels, and its brightness in each contrast. Other labels under 500 are grey matter.
TISSUES = {
    "air": ((0,), (0, 0, 0, 0)),
    "grey": ((), (0.38, 0.36, 0.45, 0.55)),
    "white": ((2, 7, 16, 28, 41, 46, 60, 85, 512, 530), (0.52, 0.45, 0.32, 0.43)),
    "fluid": ((4, 5, 14, 15, 24, 43, 44, 72), (0.12, 0.12, 0.95, 0.1)),
    "eye": ((506,), (0.14, 0.14, 0.95, 0.12)),
    "vessel": ((502, 514), (0.3, 0.85, 0.1, 0.15)),
    "muscle": ((507, 508), (0.33, 0.35, 0.15, 0.27)),
    "mucosa": ((509,), (0.33, 0.7, 0.5, 0.5)),
    "skin": ((511,), (0.45, 0.5, 0.35, 0.4)),
    "bone": ((515,), (0.07, 0.08, 0.05, 0.06)),
    "marrow": ((516,), (0.55, 0.55, 0.35, 0.4)),
    "fat": ((), (0.95, 0.95, 0.7, 0.75)),
}
TISSUE_INDEX = {name: index for index, name in enumerate(TISSUES)}
rng = np.random.default_rng(0)


def read_volume(path: object) -> Placed:
    """Read a NIfTI file in RAS order."""
    image = nib.Nifti1Image.from_filename(str(path))
    return Placed.from_grid(np.asarray(image.dataobj), image)


def read_real_heads(directory: Path) -> Iterator[tuple[str, Head]]:
    """Yield the contrast and head of each image that has a brain mask beside it."""
    for mask in sorted(directory.glob("*/*_brainmask.nii.gz")):
        brain = read_volume(mask).downsample(VOXEL_MM).values
        for name in CONTRASTS:
            if (path := mask.with_name(mask.name.replace("brainmask", name))).exists():
                yield name, (read_volume(path).downsample(VOXEL_MM).values, brain)


def sample_smooth_noise(shape: tuple[int, ...], size: float) -> np.ndarray:
    """Return smooth noise of about unit variance, with features of `size` voxels."""
    knots = rng.standard_normal([int(n / size) + 2 for n in shape], np.float32)
    return 1.7 * resample(knots, np.diag([1 / size] * 3 + [1]), shape)


def derive_brain_mask(labels: np.ndarray) -> np.ndarray:
    """Return the brain with its sulci and without the surrounding CSF, as in the real masks."""
    intracranial = (labels > 0) & (labels < 500)
    tissue = ndimage.gaussian_filter((intracranial & (labels != 24)).astype(np.float32), 1.5)
    return ndimage.binary_fill_holes(intracranial & ((tissue > 0.36) | (labels != 24)))


def synthesize_head(labels: Placed, brain: np.ndarray, contrast: str | None) -> Head:
    """Return an image of a label map in `contrast`, or with None in a random contrast."""
    tissue_by_label = np.full(600, TISSUE_INDEX["grey"])
    for index, (members, _) in enumerate(TISSUES.values()):
        tissue_by_label[list(members)] = index
    tissue, shape = tissue_by_label[labels.values], labels.shape
    # The maps do not tell fat from muscle. Fat lies under the skin, and in streaks elsewhere.
    shallow = ndimage.uniform_filter((tissue == TISSUE_INDEX["skin"]).astype(np.float32), 5)
    fatty = sample_smooth_noise(shape, rng.uniform(2, 6)) + rng.uniform(
        4, 14
    ) * shallow > rng.uniform(0.3, 1)
    tissue[fatty & (labels.values == 507)] = TISSUE_INDEX["fat"]
    tissue[
        (sample_smooth_noise(shape, 4) > rng.uniform(0.8, 2.5)) & (tissue == TISSUE_INDEX["bone"])
    ] = TISSUE_INDEX["marrow"]

    levels = rng.uniform(0.05, 1, len(TISSUES))
    if contrast:
        typical_levels = np.array([row[CONTRASTS.index(contrast)] for _, row in TISSUES.values()])
        levels = typical_levels * rng.lognormal(0, 0.25, len(TISSUES))
        levels[TISSUE_INDEX["grey"] : TISSUE_INDEX["fluid"]] = typical_levels[1:3] * rng.lognormal(
            0, 0.08, 2
        )
        if rng.random() < 0.25:  # fat suppression
            levels[[TISSUE_INDEX["fat"], TISSUE_INDEX["marrow"]]] *= rng.uniform(0.15, 0.4)
    levels[TISSUE_INDEX["air"]], levels[TISSUE_INDEX["bone"]] = (
        0,
        min(levels[TISSUE_INDEX["bone"]], 0.2),
    )
    texture = sample_smooth_noise(shape, rng.uniform(1, 3)) * np.where(
        brain, 0.04, rng.uniform(0.05, 0.25)
    )
    image = Placed(levels[tissue] * np.exp(texture), labels.affine)
    return image.downsample(VOXEL_MM).values, Placed(brain, labels.affine).downsample(
        VOXEL_MM
    ).values


def replace_brain(head: Head, donor: Case, name: str) -> Head:
    """Return the head with the donor's sequence `name` scaled into its brain mask."""
    image, brain = head
    values = read_volume(donor.sequences[name]).values
    cropped = Placed(values[compute_bounding_box(values != 0)], np.eye(4))
    fraction = Placed(cropped.values != 0, np.eye(4)).downsample(2).values
    donor_image = cropped.downsample(2).values / fraction.clip(0.5)
    nearest = ndimage.distance_transform_edt(fraction < 0.5, None, False, True)
    box = compute_bounding_box(brain > 0.5)
    steps = np.array(donor_image.shape) / [side.stop - side.start for side in box] * 0.96
    centre = np.array([(side.start + side.stop - 1) / 2 for side in box])
    matrix = nib.affines.from_matvec(
        np.diag(steps), np.array(donor_image.shape) / 2 - steps * centre
    )
    inner = ndimage.affine_transform(
        donor_image[*nearest], matrix, output_shape=image.shape, order=1, mode="nearest"
    ).clip(0)
    inner *= np.median(image[brain > 0.5]) / np.median(inner[brain > 0.5]) * rng.uniform(0.7, 1.2)
    if name == "t2":  # the fluid just outside the mask is bright too
        fluid = (ndimage.gaussian_filter(brain, 1) * 3 * sample_smooth_noise(brain.shape, 5)).clip(
            0, 1
        )
        dark = image < np.median(image[brain > 0.5]) * 0.7
        image = np.maximum(image, fluid * dark * np.percentile(inner[brain > 0.5], 95))
    return brain * inner + (1 - brain) * image, brain


def simulate_craniotomy(head: Head, contrast: str | None) -> Head:
    """Return the head after surgery: a bone flap or defect, a swollen scalp and often a cavity.

    The brain mask is unchanged, so a cavity lies inside it, and the flap outside.
    """
    image, brain = head
    inside, shape = brain > 0.5, image.shape
    level = np.median(image[inside])
    fluid = level * (rng.uniform(1.6, 2.6) if contrast == "t2" else rng.uniform(0.15, 0.6))
    height = ndimage.distance_transform_edt(~inside)  # in voxels above the brain's surface
    surface = np.argwhere(height == 1)
    centre = rng.choice(surface[surface[:, 2] >= np.percentile(surface[:, 2], 30)])
    distance = np.linalg.norm(np.moveaxis(np.indices(shape), 0, -1) - centre, axis=-1)
    distance += 0.8 * sample_smooth_noise(shape, 5)
    radius, skull = rng.uniform(8, 20), rng.uniform(2.5, 4.5)
    flap = (distance < radius) & ~inside

    def blend_intensity(region: np.ndarray, intensity: float) -> np.ndarray:
        weight = ndimage.gaussian_filter(region.astype(np.float32), 0.5)
        return image + weight * (intensity * np.exp(0.15 * sample_smooth_noise(shape, 2)) - image)

    scalp = skull + rng.uniform(2, 6) * (1 - (distance / radius) ** 2)
    image = blend_intensity(
        flap & (height > skull) & (height < scalp + 2), level * rng.uniform(0.6, 2)
    )
    # The flap is bright marrow, or after a craniectomy soft tissue or an implant.
    image = blend_intensity(
        flap & (height > 1) & (height <= skull), level * rng.choice([0.1, 0.9, 1.5, 2.2])
    )
    image = blend_intensity(
        flap & (distance > radius - 1.5) & (height <= skull), level * rng.uniform(0, 1.5)
    )
    if rng.random() < 0.6:  # an extra-axial collection, or enhancing dura
        collection = rng.choice([fluid, level * rng.uniform(1.2, 2.2)])
        image = blend_intensity(flap & (height < rng.uniform(1.1, 2.5)), collection)
    if rng.random() < 0.7:
        wall = distance + 1.5 * sample_smooth_noise(shape, 6) - rng.uniform(5, 15)
        image = blend_intensity(inside & (wall < rng.uniform(0, 2)), level * rng.uniform(1, 2))
        image = blend_intensity(inside & (wall < 0), fluid * rng.choice([1, 1, 1.5]))
    return image.clip(0), brain


def simulate_acquisition(head: Head) -> Head:
    """Return the head with a bias field, Rician noise and sometimes a partial field of view."""
    image, brain = head
    image = image * np.exp(sample_smooth_noise(image.shape, 40) * rng.uniform(0, 0.2))
    noise = rng.standard_normal((2, *image.shape), np.float32) * rng.uniform(0.01, 0.07)
    level = np.median(image[brain > 0.5])
    image = np.hypot(image + level * noise[0], level * noise[1])
    box = list(compute_bounding_box(head[0] > 0, margin=3))
    if rng.random() < 0.4:
        axis = rng.choice(3, p=(0.2, 0.2, 0.6))
        span = compute_bounding_box(brain > 0.5)[axis]
        box[axis] = slice(max(span.start - rng.integers(-6, 8), 0), span.stop + rng.integers(-4, 6))
    return image[*box], brain[*box]


def generate_training_heads(data: Path, label_directory: Path) -> Iterator[tuple[str, Head]]:
    """Yield each training head with its subdirectory."""
    donors = find_labelled_cases(sorted((data / "train").iterdir()), None, None)

    def sample_donor() -> Case:
        return donors[rng.integers(len(donors))]

    def maybe_add_craniotomy(head: Head, contrast: str | None) -> Head:
        return simulate_craniotomy(head, contrast) if rng.random() < 0.35 else head

    contrast: str | None
    for name, head in read_real_heads(data / "heads" / "train"):
        yield "train/real", head
        if rng.random() < 0.6:
            yield "train/made", simulate_craniotomy(head, name)
        # Outside the brain, a T2 looks much like a T1 or a FLAIR.
        if rng.random() < 0.8:
            contrast = "t2" if rng.random() < 0.75 else name
            yield (
                "train/made",
                maybe_add_craniotomy(replace_brain(head, sample_donor(), contrast), contrast),
            )
    for path in sorted(label_directory.glob("*.nii.gz")):
        labels = read_volume(path)
        labels = labels.crop(compute_bounding_box(labels.values > 500, margin=4))
        brain = derive_brain_mask(labels.values)
        for contrast in (*CONTRASTS, *CONTRASTS, "t2", "t2", "t2", "t2", None):
            head = synthesize_head(labels, brain, contrast)
            if contrast and rng.random() < 0.4:
                head = replace_brain(head, sample_donor(), contrast)
            yield "train/made", simulate_acquisition(maybe_add_craniotomy(head, contrast))


def write_cases(heads: Iterator[tuple[str, Head]], out: Path) -> None:
    """Write each head as a FLAIR, with its brain mask as the reference."""
    for index, (directory, (image, brain)) in enumerate(heads):
        case = out / directory / f"{Path(directory).parts[0]}{index:03}"
        case.mkdir(parents=True)
        arrays = {"flair": (image * 4000 / image.max()).astype(np.int16), "seg": brain > 0.5}
        for name, array in arrays.items():
            values = array.astype(np.uint8) if name == "seg" else array
            nib.save(nib.Nifti1Image(values, np.eye(4)), case / f"{case.name}_{name}.nii")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("data", "head_labels", "out"):
        parser.add_argument(argument, type=Path)
    arguments = parser.parse_args()
    write_cases(generate_training_heads(arguments.data, arguments.head_labels), arguments.out)
    write_cases(
        (("val", head) for _, head in read_real_heads(arguments.data / "heads" / "val")),
        arguments.out,
    )
