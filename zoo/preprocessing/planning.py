"""Decide from the voxels whether a study needs registration or skull stripping, and fit both."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import nibabel as nib
import numpy as np

from zoo.preprocessing import skull_stripping
from zoo.preprocessing.cached import EMPTY_CACHE, CachedPreprocessing
from zoo.preprocessing.loading import Study
from zoo.preprocessing.mask_transforms import find_mask_sequence
from zoo_core.errors import CaseError
from zoo_core.images.geometry import describe_grid, is_same_grid
from zoo_core.images.placed import Placed
from zoo_core.images.sources import open_volume
from zoo_core.scans.parallel import map_sequences
from zoo_core.scans.preparers import BrainExtraction, Registration, View, require_preparer

# A transform with a smaller mean displacement is replaced by the identity. The tolerance is wider
# on one grid, since the user has presumably registered those sequences already.
MOTION_TOLERANCE_MM, ONE_GRID_MOTION_TOLERANCE_MM = 0.3, 1.2
# A brain that touches a face of its grid over a larger area continues beyond the grid.
MAX_BORDER_AREA_MM2 = 1500
COARSE_SPACING_MM = 3


@dataclass(frozen=True, eq=False)
class PreprocessingPlan:
    """How to bring a study's sequences onto one grid. The default plan changes nothing.

    Attributes:
        grid: The sequence whose grid and world coordinates the output has.
        transforms: The 4×4 transform from the output's world coordinates to each sequence's.
        brain: The boolean brain mask, in the output's world coordinates.
        brain_extracted: Whether zoo computed `brain`, rather than the user.
        registered: Whether registration has run, even if it moved nothing.
    """

    grid: str | None = None
    transforms: dict[str, np.ndarray] = field(default_factory=dict)
    brain: Placed | None = None
    brain_extracted: bool = False
    registered: bool = False

    @property
    def moved_sequences(self) -> list[str]:
        """The sequences whose transform is not the identity."""
        return [name for name, matrix in self.transforms.items() if not _is_identity(matrix)]


class PreprocessingPlanner:
    """Makes the plans of one study. It extracts each brain once, and reuses `cached` results."""

    def __init__(
        self, study: Study, check_content: bool, cached: CachedPreprocessing = EMPTY_CACHE
    ) -> None:
        self.study, self.case = study, study.case
        self.check_content, self.cached = check_content, cached

    def plan(self, register: bool = False, shared_mask: bool = False) -> PreprocessingPlan:
        """Return the transforms and the brain mask that the study needs.

        Args:
            register: Register the sequences even if they are on one grid.
            shared_mask: Whether one mask has skull-stripped all sequences.

        Raises:
            CaseError: If a necessary preparer is not installed, or no brain is found.
        """
        study, cached_plan = self.study, self._load_cached_plan()
        if cached_plan:
            plan = cached_plan
        elif register or not study.on_one_grid:
            plan = self._register_sequences(shared_mask)
        else:
            plan = PreprocessingPlan(self._select_grid(), dict.fromkeys(study.files, np.eye(4)))
        if self.case.brain_mask:
            plan = replace(plan, brain=self._read_user_brain_mask(plan))
        else:
            cached_brain = self._load_cached_brain_mask() if cached_plan else None
            brain = cached_brain or self._extract_brain(plan)
            plan = replace(plan, brain=brain, brain_extracted=brain is not None)
        if study.on_one_grid and not (plan.moved_sequences or plan.brain_extracted):
            return replace(plan, grid=None, transforms={})
        return plan

    def validate_user_brain_mask(self, plan: PreprocessingPlan) -> None:
        """Raise `CaseError` if the case's own brain mask includes the skull."""
        if self.case.brain_mask and plan.brain:
            crop = self.study.crops[plan.grid or self._select_grid()].apply_mask(plan.brain)
            if evidence := skull_stripping.detect_skull(crop):
                raise CaseError(
                    f"The brain mask {self.case.brain_mask} seems to leave the skull on: "
                    f"{evidence}. Give one of the brain alone, or none."
                )

    def _select_grid(self) -> str:
        """Return the sequence that `case.grid` requests for the output, or the preferred one."""
        requested, study = self.case.grid, self.study
        if requested and requested in study.files:
            return requested
        if requested and not study.on_one_grid:
            raise CaseError(
                f"The outputs cannot lie on the grid of {requested}, which is not among the "
                f"sequences in use. Give --grid one of {', '.join(study.files)}."
            )
        return study.grid_candidates[0]

    def _load_cached_plan(self) -> PreprocessingPlan | None:
        """Return the cached transforms, unless they lack a sequence or have another output grid."""
        study = self.study
        if not study.files.keys() <= self.cached.transforms.keys():
            return None
        transforms = {name: np.array(self.cached.transforms[name], float) for name in study.files}
        candidates = [self._select_grid()]
        if study.on_one_grid:
            candidates += study.grid_candidates
        grid = next((name for name in candidates if _is_identity(transforms[name])), None)
        return PreprocessingPlan(grid, transforms, registered=True) if grid else None

    def _register_sequences(self, shared_mask: bool) -> PreprocessingPlan:
        study = self.study
        first, *others = study.files.values()
        other = next((file for file in others if not is_same_grid(first, file)), first)
        register = require_preparer(
            Registration,
            f"The sequences are on different grids: {first.name} has {describe_grid(first)}, "
            f"but {other.name} has {describe_grid(other)}",
            "register them to one another, as with ANTs; resampling does not replace that",
        )
        grid = self._select_grid()
        own_outline = bool(self._skull_evidence) or not shared_mask
        views = {name: view._replace(own_outline=own_outline) for name, view in self._views.items()}
        points = {name: view.brain.get_points_mm() for name, view in views.items()}
        sizes = {name: len(points[name]) * views[name].brain.spacing.prod() for name in views}
        for name, size in sizes.items():
            if not size:
                raise CaseError(f"No brain was found in {study.files[name].name}. Is it of a head?")
        # The fixed image shows nearly the whole brain, and does not depend on the requested grid.
        min_size = 0.8 * max(sizes.values())
        fixed = next(name for name in study.grid_candidates if sizes[name] > min_size)
        fits = map_sequences(
            views, lambda name: np.eye(4) if name == fixed else register(views[fixed], views[name])
        )
        tolerance_mm = ONE_GRID_MOTION_TOLERANCE_MM if study.on_one_grid else MOTION_TOLERANCE_MM

        def find_aligned_sequences(reference: str) -> list[str]:
            return [
                name
                for name, fit in fits.items()
                if compute_mean_displacement(fit, fits[reference], points[fixed]) < tolerance_mm
            ]

        if study.on_one_grid and grid != self.case.grid:
            grid = max(study.grid_candidates, key=lambda name: len(find_aligned_sequences(name)))
        transforms = {name: fit @ np.linalg.inv(fits[grid]) for name, fit in fits.items()}
        transforms |= dict.fromkeys(find_aligned_sequences(grid), np.eye(4))
        return PreprocessingPlan(grid, transforms, registered=True)

    @cached_property
    def _skull_evidence(self) -> dict[str, str]:
        """The result of `detect_skull` for each sequence that has a skull."""
        crops = self.study.crops
        # An image that is large enough to show a face is checked even without `check_content`.
        names = [
            name
            for name, crop in crops.items()
            if self.check_content or crop.extent_mm.max() >= skull_stripping.MIN_HEAD_EXTENT_MM
        ]
        results = map_sequences(names, lambda name: skull_stripping.detect_skull(crops[name]))
        return {name: evidence for name, evidence in results.items() if evidence}

    @cached_property
    def _views(self) -> dict[str, View]:
        """Each sequence with its brain probability, in its own world coordinates."""
        views = {}
        for name, crop in self.study.crops.items():
            filename, image = self.study.files[name].name, crop.positive_image
            if name not in self._skull_evidence:
                views[name] = View(image, crop.mask.downsample(COARSE_SPACING_MM))
            elif brain := skull_stripping.threshold_stripped_brain(crop):
                views[name] = View(image, brain)
            else:
                extract_brain = require_preparer(
                    BrainExtraction,
                    f"{filename} seems to have its skull on: {self._skull_evidence[name]}",
                    "give a brain mask with --brain-mask, as from HD-BET or SynthStrip",
                )
                views[name] = View(image, extract_brain(image))
                skull_stripping.reject_ct(views[name], filename)
        return views

    def _extract_brain(self, plan: PreprocessingPlan) -> Placed | None:
        """Return the fused brain mask, or None if no sequence has a skull."""
        if not self._skull_evidence:
            return None
        heads: list[View] = []
        stripped: list[View] = []
        for name, (image, probability, _) in self._views.items():
            to_output = np.linalg.inv(plan.transforms[name])
            group = heads if name in self._skull_evidence else stripped
            group.append(
                View(image.apply_transform(to_output), probability.apply_transform(to_output))
            )
        assert plan.grid
        output = self.study.get_empty_image(plan.grid)
        brain = skull_stripping.fuse_brain_masks(heads, stripped, output)
        # The mask is saved on the output grid. Using that form makes a cached run identical.
        on_output_grid = Placed(brain.resample_to(output), output.affine)
        return brain if _extends_beyond_grid(on_output_grid) else on_output_grid

    def _load_cached_brain_mask(self) -> Placed | None:
        if not self.cached.brain_mask:
            return None
        file = open_volume(self.cached.brain_mask)
        brain = Placed.from_grid(file.read_values() > 0, file)
        # Quality control needs the part of the brain beyond the output grid, which is not saved.
        if self.check_content and not self.study.on_one_grid and _extends_beyond_grid(brain):
            return None
        return brain if brain.values.any() else None

    def _read_user_brain_mask(self, plan: PreprocessingPlan) -> Placed:
        assert self.case.brain_mask and plan.grid
        file = open_volume(self.case.brain_mask)
        grids = {plan.grid: self.study.files[plan.grid]} | self.study.files  # the output's first
        name = f"The brain mask {file.name}"
        sequence, brain = find_mask_sequence(file.read_values() > 0.5, file, grids, name)
        if not brain.values.any():
            raise CaseError(f"{name} is empty. Give one that is 1 in the brain.")
        return brain.apply_transform(np.linalg.inv(plan.transforms[sequence]))


def compute_mean_displacement(first: np.ndarray, second: np.ndarray, points: np.ndarray) -> float:
    """Return the mean distance in mm between (N, 3) `points` under two 4×4 transforms."""
    return float(np.linalg.norm(nib.affines.apply_affine(first - second, points), axis=1).mean())


def _is_identity(matrix: np.ndarray) -> bool:
    return bool(np.array_equal(matrix, np.eye(4)))


def _extends_beyond_grid(brain: Placed) -> bool:
    voxel_face_mm2 = brain.spacing.prod() / brain.spacing
    return any(
        brain.values.take(index, axis).sum() * voxel_face_mm2[axis] > MAX_BORDER_AREA_MM2
        for axis in range(3)
        for index in (0, -1)
    )
