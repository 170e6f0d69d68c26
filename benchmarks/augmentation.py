"""Our augmentations beside MONAI's, on one 64³ patch: python benchmarks/augmentation.py CASE"""

import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import torch
from monai import transforms

from zoo.datasets.discovery import resolve_single_case
from zoo.training.acquisition_transforms import simulate_low_resolution
from zoo.training.cache import get_or_preprocess_case
from zoo.training.intensity_transforms import augment_intensity
from zoo.training.patch_extractor import PatchExtractor
from zoo_core.training.recipe import get_recipe

SIZE = (64, 64, 64)


def main(case_directory: str, cache: Path) -> None:
    """Print the best CPU time of each augmentation, on a patch of the case."""
    always = dict.fromkeys(("warp", "bias_field", "gamma", "noise"), 1)
    recipe = get_recipe("diffbts").changed({"patches": {"size": SIZE}, "augmentation": always})
    extractor = PatchExtractor(
        [get_or_preprocess_case(resolve_single_case(case_directory), recipe, cache, False)],
        recipe,
        torch.device("cpu"),
    )
    rng, context = np.random.default_rng(0), extractor.read_box(0, [slice(16, 128)] * 3)
    patch = extractor.extract_patch(rng, 0, 1, True)
    image, brain = patch[:4], patch[4:5]
    channel_wise: dict = {"prob": 1, "channel_wise": True}
    warp = transforms.Rand3DElastic((5, 7), (50, 150), 1, [0.5] * 3, spatial_size=SIZE)
    blur = transforms.RandSimulateLowResolution(
        1, "area", zoom_range=(0.5, 0.5), align_corners=False
    )
    intensity = transforms.Compose(
        [
            transforms.RandBiasField(prob=1),
            transforms.RandAdjustContrast(1),
            transforms.RandScaleIntensity(0.2, **channel_wise),
            transforms.RandShiftIntensity(0.2, **channel_wise),
            transforms.RandGaussianNoise(1),
        ]
    )
    pairs = {
        "Crop, rotation and elastic warp": (
            lambda: extractor.extract_patch(rng, 0, 1, True),
            lambda: warp(context),
        ),
        "Low resolution": (
            lambda: simulate_low_resolution(image, np.full(3, 2)),
            lambda: blur(image),
        ),
        "Bias, gamma, scale, shift and noise": (
            lambda: augment_intensity(image[None], brain[None], recipe.augmentation, rng),
            lambda: intensity(image) * brain,
        ),
    }
    print("| Milliseconds of CPU | Ours | MONAI's |\n|---|---|---|")
    for name, functions in pairs.items():
        best = (
            min(timeit.repeat(function, timer=time.process_time, number=1))
            for function in functions
        )
        print(f"| {name} | {' | '.join(f'{1000 * seconds:.0f}' for seconds in best)} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(sys.argv[1], Path(directory))
