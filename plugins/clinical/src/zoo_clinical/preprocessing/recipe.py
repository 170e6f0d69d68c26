"""The brain extractor's recipe, for the dataset that scripts/brain_training_set.py writes.

That dataset has 2.5 mm voxels under 1 mm headers, so each length here is in units of 2.5 mm.
"""

from zoo_core.scans.normalisation import Preprocessing
from zoo_core.training.recipe import Augmentation, Patches, Recipe, Stage

BRAIN = Recipe(
    architecture="brain-unet",
    sequences=("flair",),
    # Min-max scaling maps air to zero, whether it is noisy or was set to zero.
    preprocessing=Preprocessing(scaling="minmax", clip=(0.5, 99)),
    patches=Patches(size=(48, 48, 48), batch=3, on_tumour=0.5),
    augmentation=Augmentation(
        swap_axes=0.1,
        warp=0.7,
        degrees=25,
        zoom=1.2,
        elastic_mm=2,
        thick_slices=0.15,
        slice_mm=2.8,
        bias_field=0.7,
        gamma=0.6,
        scale_by=0.3,
        shift=0.3,
        shift_range=(-0.03, 0.05),
    ),
    stages=(Stage(optimizer="muon", rate=4e-3, weight_decay=0.05, betas=(0.9, 0.99), warmup=0.02),),
    clip_gradient=2,
    steps=4000,
    validations=3,
)
