"""The models through the API: loading, and file to file."""

import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np

import zoo
from harness import Row, Setup, measure_seconds
from peers import BUNDLE_TITLE
from zoo.prediction.model import Model
from zoo_core.cases import Case


def time_file_to_file(model: Model, case: Case | Path, out: Path) -> float:
    """Return the seconds from the input files to a saved mask."""
    return measure_seconds(lambda: model.predict(case).save(out, overwrite=True))


def write_upsampled_case(case: Case, directory: Path) -> Path:
    """Write a copy of `case` with 0.5 mm voxels."""
    directory.mkdir(exist_ok=True)
    for name, path in case.sequences.items():
        image = nib.Nifti1Image.from_filename(str(path))
        voxels = np.asarray(image.dataobj).repeat(2, 0).repeat(2, 1).repeat(2, 2)
        affine = image.affine @ np.diag([0.5, 0.5, 0.5, 1])
        nib.Nifti1Image(voxels, affine).to_filename(directory / f"{name}.nii.gz")
    return directory


def time_prediction(setup: Setup) -> Iterator[Row]:
    """Time loading each model, and its warm prediction of each case."""
    cases = setup.list_cases()
    for name in setup.models:
        load = partial(zoo.load, name, device=setup.device)
        yield Row(f"{name}: load", measure_seconds(load, repeats=3, warm_up=True))
        model = load()
        # A GPU selects its kernels for each new shape, so every case needs a warm-up there.
        for case in cases[:1] if setup.device == "cpu" else cases:
            model.predict(case)
        durations = [
            time_file_to_file(model, case, setup.temporary_directory / "masks") for case in cases
        ]
        note = f"smallest tumour {durations[0]:.2f} s, largest {durations[-1]:.2f} s"
        yield Row(f"{name}: file to file, median", statistics.median(durations), BUNDLE_TITLE, note)


def time_high_resolution_scan(setup: Setup) -> Iterator[Row]:
    """Time each model on a scan with 0.5 mm voxels."""
    cases = setup.list_cases()
    directory = write_upsampled_case(cases[len(cases) // 2], setup.temporary_directory / "fine")
    for name in setup.models:
        model = zoo.load(name, device=setup.device)
        model.predict(cases[0])
        yield Row(
            f"{name}: a 0.5 mm scan",
            time_file_to_file(model, directory, setup.temporary_directory / "masks"),
        )
