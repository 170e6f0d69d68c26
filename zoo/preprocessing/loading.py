"""Read a case's sequences, each on the grid of its own file."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from math import prod

import numpy as np

from zoo.preprocessing.foreground import ForegroundCrop, read_foreground_crop
from zoo_core.cases.case import Case
from zoo_core.errors import CaseError
from zoo_core.images.geometry import compute_voxel_volume_ml, is_same_grid
from zoo_core.images.nifti import Volume, by
from zoo_core.images.placed import Placed
from zoo_core.images.sources import open_volume
from zoo_core.scans.parallel import map_sequences

THICK_SLICE_MM = 3.0
MAX_EXTENT_LITRES = 64  # A 400 mm cube holds any head with the air around it.


@dataclass(frozen=True, eq=False)
class Study:
    """A case's opened files and their foreground crops, by sequence name, before resampling."""

    case: Case
    files: dict[str, Volume]
    crops: dict[str, ForegroundCrop]

    @cached_property
    def on_one_grid(self) -> bool:
        """Whether all sequences have the same voxel grid."""
        first, *others = self.files.values()
        return all(is_same_grid(first, other) for other in others)

    @property
    def grid_candidates(self) -> list[str]:
        """The sequence names by preference for the output grid: t1ce, and then the finest."""

        def get_rank(name: str) -> tuple[bool, float, bool]:
            # Rounding keeps floating-point noise in a header from deciding the order.
            voxel_mm3 = round(compute_voxel_volume_ml(self.crops[name].affine) * 1000, 2)
            return name != "t1ce", voxel_mm3, name != "flair"

        return sorted(self.crops, key=get_rank)

    @property
    def warnings(self) -> list[str]:
        """The non-fatal defects of the files' headers, voxels and slice thickness."""
        warnings = [warning for file in self.files.values() for warning in file.warnings]
        for name, crop in self.crops.items():
            if crop.non_finite_count:
                warnings.append(
                    f"{self.files[name].name} has {crop.non_finite_count} NaN or infinite voxels, "
                    "set to background."
                )
        thickness_mm = max(crop.image.spacing.max() for crop in self.crops.values())
        if thickness_mm > THICK_SLICE_MM + 1e-3:
            warnings.append(f"Slices are {thickness_mm:.3g} mm thick, so the mask will be coarse.")
        return warnings

    def get_empty_image(self, name: str) -> Placed:
        """Return an all-False image on the whole grid of the sequence `name`, in RAS order."""
        file = self.files[name]
        return Placed.from_grid(np.broadcast_to(False, file.shape), file)


def read_study(case: Case, names: Sequence[str]) -> Study:
    """Read the sequences `names` of `case`.

    Raises:
        CaseError: If a file is unreadable or too large, or two sequences have identical voxels.
    """
    files = {name: open_volume(case.sequences[name]) for name in names}
    crops = map_sequences(names, lambda name: read_foreground_crop(files[name]))
    for name, crop in crops.items():  # Skull stripping would allocate this extent at 2.5 mm.
        reject_oversized_extent(tuple(crop.extent_mm), files[name].name)
    for first, second in combinations(names, 2):
        if _are_identical(crops[first].values, crops[second].values):
            raise CaseError(
                f"{files[first].name} and {files[second].name} hold identical voxels, so they "
                "cannot be two sequences. Give each sequence's own file."
            )
    return Study(case, files, crops)


def reject_oversized_extent(extent_mm: tuple[float, ...], name: str) -> None:
    """Raise `CaseError` if a box of `extent_mm` exceeds `MAX_EXTENT_LITRES`."""
    if prod(extent_mm) > MAX_EXTENT_LITRES * 1e6:
        raise CaseError(
            f"The foreground of {name} spans {by(np.round(extent_mm))} mm, over the limit of "
            f"{MAX_EXTENT_LITRES} L, which is more than any head. Check its voxel size."
        )


def _are_identical(first: np.ndarray, second: np.ndarray) -> bool:
    """Compare two arrays, starting with one slice, which usually settles it."""
    middle = slice(len(first) // 2, len(first) // 2 + 1)
    return np.array_equal(first[middle], second[middle]) and np.array_equal(first, second)
