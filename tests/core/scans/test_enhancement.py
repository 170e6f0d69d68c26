"""Comparison of two T1-weighted images for contrast enhancement."""

import numpy as np
import pytest

from zoo_core.images.geometry import make_translation
from zoo_core.images.placed import Placed
from zoo_core.scans.enhancement import MIN_ENHANCEMENT_SCORE, compare_enhancement
from zoo_core.scans.preparers import View

MOTION = make_translation((7.3, -4, 2.5))


def make_view(data, seed, affine):
    noise = np.random.default_rng(seed).normal(1, 0.03, data.shape)
    values = (data * noise * 10.0**seed).astype(np.float32)
    return View(Placed(values, affine), Placed(data > 0, affine).downsample(2))


@pytest.mark.parametrize(
    ("first", "second", "expected_sign"),
    [("t1", "t1ce", 1), ("t1ce", "t1", -1), ("t1", "t1", 0), ("t1ce", "t1ce", 0)],
)
def test_score_shows_which_image_enhances(scan_factory, first, second, expected_sign):
    fixed = make_view(scan_factory.data[first], 0, np.eye(4))
    # The second image has moved, and has its axes in another order.
    moving = make_view(scan_factory.data[second].T, 1, MOTION @ np.eye(4)[[2, 1, 0, 3]])
    score = compare_enhancement(fixed, moving, lambda *_: MOTION)
    sign = np.sign(score) if abs(score) >= MIN_ENHANCEMENT_SCORE else 0
    assert sign == expected_sign
