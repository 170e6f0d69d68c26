"""Ignore an automatically discovered brain mask if the scans are already skull-stripped."""

from dataclasses import replace

import numpy as np

from zoo.preprocessing.loading import Study
from zoo.preprocessing.skull_stripping import detect_skull
from zoo_core.images.geometry import compute_voxel_volume_ml
from zoo_core.images.sources import open_volume

# Two tools' masks of one brain differ by far less than this factor, and a head by more.
MAX_FOREGROUND_TO_MASK_RATIO = 1.5


def drop_redundant_brain_mask(study: Study) -> Study:
    """Return `study` without a discovered brain mask that could only remove brain or tumour."""
    case = study.case
    if not (case.brain_mask and case.brain_mask_found):
        return study
    mask = open_volume(case.brain_mask)
    mask_ml = np.count_nonzero(mask.read_values() > 0.5) * compute_voxel_volume_ml(mask.affine)
    for crop in study.crops.values():
        if crop.volume_ml > MAX_FOREGROUND_TO_MASK_RATIO * mask_ml or detect_skull(crop):
            return study
    return replace(study, case=replace(case, brain_mask=None))
