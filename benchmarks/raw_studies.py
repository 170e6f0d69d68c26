"""How well raw studies are prepared. The figures are in docs/raw-studies.md.

    python benchmarks/raw_studies.py DATA ORIGINALS brains motion mismatch shifts
    python benchmarks/raw_studies.py DATA ORIGINALS study heads moved --model NAME --cases 4

The second line's parts run a tumour model. benchmarks/raw_speed.py has the times.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from scipy.spatial.transform import Rotation

import zoo
from harness import get_reference
from zoo.datasets.discovery import find_cases, resolve_single_case
from zoo.prediction.model import Model
from zoo.preprocessing.cached import EMPTY_CACHE, CachedPreprocessing
from zoo.preprocessing.loading import read_study
from zoo.preprocessing.planning import PreprocessingPlanner, compute_mean_displacement
from zoo.preprocessing.scan import Scan, read_scan
from zoo_core.cases import Case
from zoo_core.errors import CaseError
from zoo_core.images.labels import read_labels
from zoo_core.images.overlap import compute_dice
from zoo_core.images.placed import Placed
from zoo_core.images.sources import open_volume
from zoo_core.names import SEQUENCES

MAX_DEGREES, MAX_SHIFT_MM, SLICE_MM = 10, 15, 5
Images = dict[str, Placed]


@dataclass
class Setup:
    """The options of one run."""

    data: Path
    originals: Path
    cases: int | None
    model_name: str | None

    @cached_property
    def model(self) -> Model:
        return zoo.load(self.model_name, device="cpu")

    def list_cases(self, subdirectory: str) -> list[Case]:
        """Return the cases in `subdirectory`, evenly spaced if their number is limited."""
        cases = [replace(case, brain_mask=None) for case in find_cases([self.data / subdirectory])]
        count = min(self.cases or len(cases), len(cases))
        return [cases[index * len(cases) // count] for index in range(count)]


def read_image(source: Any) -> Placed:
    """Read a volume as float32 in RAS order."""
    file = open_volume(source)
    return Placed.from_grid(file.read_values().astype(np.float32), file)


def read_images(case: Case) -> Images:
    return {name: read_image(source) for name, source in case.sequences.items()}


def find_brain_mask(case: Case) -> Path:
    return next(get_reference(case).parent.glob("*_brainmask.nii.gz"))


def make_case(images: Images, grid: str | None = None) -> Case:
    """Return an in-memory case of `images`."""
    files: dict = {
        name: nib.Nifti1Image(image.values, image.affine) for name, image in images.items()
    }
    return replace(resolve_single_case(**files), grid=grid)


def read_all_sequences(case: Case) -> Scan:
    return read_scan(case, accepts=[frozenset(case.sequences)])


def sample_rigid_motion(centre: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a random 4×4 rotation about `centre` with a translation."""
    axis, direction = (v / np.linalg.norm(v) for v in rng.normal(size=(2, 3)))
    rotation = Rotation.from_rotvec(axis * rng.uniform(0, MAX_DEGREES), degrees=True).as_matrix()
    return nib.affines.from_matvec(
        rotation, centre - rotation @ centre + direction * rng.uniform(0, MAX_SHIFT_MM)
    )


def thicken_slices(image: Placed, axis: int) -> Placed:
    """Average each `SLICE_MM` slices along `axis` into one."""
    values = np.moveaxis(image.values, axis, 0)
    values = values[: len(values) // SLICE_MM * SLICE_MM].reshape(-1, SLICE_MM, *values.shape[1:])
    steps = np.where(np.arange(3) == axis, SLICE_MM, 1)
    thick_to_thin = nib.affines.from_matvec(np.diag(steps), (steps - 1) / 2)
    return Placed(np.moveaxis(values.mean(1), 0, axis), image.affine @ thick_to_thin)


@dataclass
class Trial:
    """A case before and after each sequence was moved by its own rigid motion."""

    case: Case
    original: Images
    moved: Images
    motions: dict[str, np.ndarray]
    brain: np.ndarray  # points, before any motion


def generate_motion_trials(setup: Setup) -> Iterator[tuple[str, Trial]]:
    """Yield the kind of case and a trial, for the heads and for thickened BraTS cases."""
    rng = np.random.default_rng(0)
    for kind, subdirectory in (("heads", "heads/val"), ("BraTS in 5 mm slices", "val")):
        for case in setup.list_cases(subdirectory):
            original = read_images(case)
            brain = read_image(find_brain_mask(case)) if kind == "heads" else original["flair"]
            points = Placed(brain.values != 0, brain.affine).downsample(6).get_points_mm()
            if kind != "heads":
                axes = rng.permutation([0, 1, 2, rng.integers(3)])
                original = {
                    n: thicken_slices(original[n], k) for n, k in zip(original, axes, strict=True)
                }
            motions = {name: sample_rigid_motion(points.mean(0), rng) for name in original}
            moved = {name: original[name].apply_transform(motions[name]) for name in original}
            yield kind, Trial(case, original, moved, motions, points)


def report_brain_masks(setup: Setup) -> None:
    """Print the brain mask's Dice with the data set's, from each sequence alone and from all."""
    rows = defaultdict(list)
    for case in setup.list_cases("heads/val"):
        reference, tumour = (
            read_image(find_brain_mask(case)),
            read_image(get_reference(case)).values > 0,
        )
        single_sequences = {name: [name] for name in case.sequences}
        for title, names in (single_sequences | {"all": list(case.sequences)}).items():
            brain = PreprocessingPlanner(read_study(case, names), True).plan().brain
            assert brain is not None
            predicted = brain.resample_to(reference)
            rows[title].append(
                (compute_dice(predicted, reference.values > 0), predicted[tumour].mean())
            )
    for title, values in rows.items():
        mean, minimum = np.mean(values, 0), np.min(values, 0)
        print(
            f"Brain from {title}, {len(values)} heads: Dice {mean[0]:.3f} (min {minimum[0]:.3f}), "
            f"holds {mean[1]:.1%} of the tumour (min {minimum[1]:.1%})"
        )


def report_registration(setup: Setup) -> None:
    """Print the mean displacement left in the brain, for each sequence against FLAIR."""
    errors: dict[str, list[float]] = defaultdict(list)
    for kind, trial in generate_motion_trials(setup):
        study = read_study(make_case(trial.moved, "flair"), list(trial.moved))
        transforms, motions = PreprocessingPlanner(study, True).plan().transforms, trial.motions
        errors[kind] += [
            compute_mean_displacement(
                transforms[name] @ motions["flair"], motions[name], trial.brain
            )
            for name in transforms.keys() - {"flair"}
        ]
        if kind == "heads":  # Some came misaligned, so the same fit is made without the motion.
            offset = nib.affines.from_matvec(np.eye(3), (0.5, 0, 0))  # onto a grid of its own
            original = {
                n: i if n == "flair" else i.apply_transform(offset)
                for n, i in trial.original.items()
            }
            original_plan = PreprocessingPlanner(
                read_study(make_case(original, "flair"), list(original)), True
            ).plan()
            errors["heads, against their fit when still"] += [
                compute_mean_displacement(
                    transforms[name] @ motions["flair"],
                    motions[name] @ np.linalg.inv(offset) @ original_plan.transforms[name],
                    trial.brain,
                )
                for name in transforms.keys() - {"flair"}
            ]
    for kind, values in errors.items():
        print(
            f"Moved {kind}: {np.sum(np.less(values, 1))} of {len(values)} fits leave under 1 mm; "
            f"median {np.median(values):.2f} mm, most {max(values):.2f} mm"
        )


def is_rejected(images: Images) -> bool:
    """Return True if preprocessing raises a CaseError for `images`."""
    try:
        read_all_sequences(make_case(images))
    except CaseError:
        return True
    return False


def report_subject_mismatch(setup: Setup) -> None:
    """Print how often a mirrored sequence, or another patient's, is rejected."""
    for subdirectory in ("heads/val", "val"):
        cases = [case for case in setup.list_cases(subdirectory) if len(case.sequences) > 1]
        rejected = defaultdict(list)
        for index, case in enumerate(cases):
            images, other = read_images(case), cases[index - 1]
            shared = [name for name in SEQUENCES if name in images and name in other.sequences]
            name = shared[index % len(shared)]
            rejected["another patient's"].append(
                is_rejected(images | {name: read_image(other.sequences[name])})
            )
            mirror = Placed(images[name].values[::-1], images[name].affine)
            rejected["mirrored"].append(is_rejected(images | {name: mirror}))
        for kind, values in rejected.items():
            print(
                f"In {subdirectory}, one sequence {kind}: rejected {sum(values)} of {len(values)}"
            )


def report_shifts(setup: Setup) -> None:
    """Print the error left when T1ce is shifted on the common grid of a BraTS case."""
    results = defaultdict(list)
    for index, case in enumerate(setup.list_cases("val")):
        images = read_images(case)
        t1ce, axis = images["t1ce"], index % 3
        for mm in (0, 2, 4):
            scan = read_all_sequences(
                make_case(images | {"t1ce": Placed(np.roll(t1ce.values, mm, axis), t1ce.affine)})
            )
            expected = nib.affines.from_matvec(np.eye(3), mm * t1ce.affine[:3, axis])
            fit = np.array(scan.transforms.get("t1ce", np.eye(4)))
            results[mm].append(
                (
                    bool(scan.steps),
                    compute_mean_displacement(fit, expected, t1ce.downsample(6).get_points_mm()),
                )
            )
    for mm, values in results.items():
        moved, errors = np.transpose(values)
        print(
            f"T1ce shifted by {mm} mm: registered {moved.sum():.0f} of {len(moved)}; "
            f"median error {np.median(errors):.2f} mm, most {errors.max():.2f} mm"
        )


def compute_wt_dice(
    setup: Setup, case: Case, expected: Placed, cached: CachedPreprocessing = EMPTY_CACHE
) -> float:
    """Return the WT Dice on the reference's grid, which is in the FLAIR's frame."""
    scan = setup.model.load_scan(replace(case, grid="flair"), cached=cached)
    probability = setup.model.segment_scan(scan).probabilities["wt"]
    predicted = Placed.from_grid(np.asarray(probability.dataobj), probability).resample_to(expected)
    return compute_dice(predicted > 0.5, expected.values > 0)


def report_raw_study(setup: Setup) -> None:
    """Print the WT Dice of the real raw study."""
    (case,) = find_cases([setup.originals / "raw_study"])
    subdirectory = setup.originals / "raw_study_reference"
    labels, image = read_labels(subdirectory / "tumour_on_flair.nii.gz")
    dice = compute_wt_dice(setup, case, Placed.from_grid(labels, image))
    print(f"The raw study: WT Dice {dice:.3f}")


def print_comparison(title: str, pairs: list) -> None:
    before, after = np.mean(pairs, 0)
    print(f"{title}, {len(pairs)} cases: WT Dice {before:.3f} against {after:.3f}", flush=True)


def report_mask_source(setup: Setup) -> None:
    """Print WT Dice with zoo's brain masks and with the data set's."""
    pairs = []
    for case in filter(setup.model.accepts_case, setup.list_cases("heads/val")):
        both = (case, replace(case, brain_mask=find_brain_mask(case)))
        pairs.append(
            tuple(
                compute_wt_dice(setup, variant, read_image(get_reference(case))) for variant in both
            )
        )
    print_comparison("Our brain masks against theirs", pairs)


def report_motion_dice(setup: Setup) -> None:
    """Print WT Dice with and without simulated motion."""
    pairs = defaultdict(list)
    for kind, trial in generate_motion_trials(setup):
        if setup.model.accepts_case(trial.case):
            expected = read_image(get_reference(trial.case))
            after = compute_wt_dice(
                setup, make_case(trial.moved), expected.apply_transform(trial.motions["flair"])
            )
            # The still case is told that it is aligned, so that it has no error of registration.
            aligned = dict.fromkeys(trial.original, np.eye(4).tolist())
            before = compute_wt_dice(
                setup, make_case(trial.original), expected, CachedPreprocessing(aligned)
            )
            pairs[kind].append((after, before))
    for kind, values in pairs.items():
        print_comparison(f"Moved {kind} against still", values)


PARTS = {
    "brains": report_brain_masks,
    "motion": report_registration,
    "mismatch": report_subject_mismatch,
    "shifts": report_shifts,
    "study": report_raw_study,
    "heads": report_mask_source,
    "moved": report_motion_dice,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="It holds val/ and heads/val/.")
    parser.add_argument("originals", type=Path)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--cases", type=int, help="At most this many of each kind.")
    parser.add_argument("--model")
    arguments = parser.parse_args()
    for part in arguments.parts:
        PARTS[part](Setup(arguments.data, arguments.originals, arguments.cases, arguments.model))
