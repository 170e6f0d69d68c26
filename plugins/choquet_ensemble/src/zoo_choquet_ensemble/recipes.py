"""The members' training: Ranger, then weight averaging with Adam."""

from zoo_core.scans.normalisation import Preprocessing
from zoo_core.training.recipe import STRONG, Augmentation, Loss, Patches, Recipe, Stage

RANGER = "lookahead_radam"

PAPER = Recipe(
    architecture="shuffle-unet",
    preprocessing=Preprocessing(scaling="minmax", clip=(1, 99)),
    patches=Patches(size=(128, 128, 128), batch=1, on_tumour=0),
    augmentation=Augmentation(
        flip=0.4,
        swap_axes=0.8,
        scale=0.8,
        shift=0.1,
        shift_range=(0, 0.1),
        noise=0.8,
        noise_range=(0.1, 0.1),
        drop_sequence=0.16,
    ),
    loss=Loss(bce=0, squared=True),
    stages=(
        Stage(length=250, optimizer=RANGER, rate=1e-4, betas=(0.95, 0.999), hold=100 / 250),
        *[Stage(length=30, optimizer="adam", rate=5e-5, reach=30 / 40, snapshots=10)] * 5,
    ),
    epochs=400,
    validations=40,
    keep=2,
)

COMPACT = Recipe(
    architecture="shuffle-unet",
    config={"width": 16, "norm": "batch", "upsampling": "nearest", "head_bias": -3},
    # The brightest voxels are often the tumour itself, so min-max scaling varies with the case.
    preprocessing=Preprocessing(scaling="zscore"),
    patches=Patches(size=(96, 96, 96), batch=4, coarse=0.15),
    augmentation=STRONG.changed({"drop_sequence": 0.2}),
    loss=Loss(bce=1),
    stages=(
        Stage(
            length=9,
            optimizer="muon",
            rate=3e-3,
            weight_decay=0.05,
            betas=(0.9, 0.99),
            warmup=0.02,
            reach=0.9,
        ),
        Stage(length=1, optimizer="adam", rate=1e-4, warmup=0.1, reach=0.75, snapshots=20),
    ),
    clip_gradient=2,
    steps=10000,
    keep=2,
)

VARIANTS = ({"merge": "channel-shuffle"}, {"merge": "width-shuffle"}, {"pool": "related"})
CHANNEL, WIDTH, RELATED = (
    COMPACT.changed({"config": variant, "seed": seed}) for seed, variant in enumerate(VARIANTS, 1)
)
# Oedema is faint without FLAIR, and a network that lacks FLAIR in one patch of twenty misses it.
# This tunes a trained member, given with --from, to stand in for the ensemble on such cases.
WITHOUT_FLAIR = CHANNEL.changed(
    {
        "sequences": ("t1", "t1ce", "t2"),
        "patches": {"coarse": 0},
        "augmentation": {"drop_sequence": 0},
        "loss": {"miss_cost": (1.5, 1, 1)},
        "stages": (CHANNEL.stages[0].changed({"rate": 7e-4}), CHANNEL.stages[1]),
        "freeze_norms": True,
        "steps": 2000,
        "keep": 1,
        "seed": 4,
    }
)
PAPER_CHANNEL, PAPER_WIDTH, PAPER_RELATED = (
    PAPER.changed({"config": variant, "seed": seed}) for seed, variant in enumerate(VARIANTS, 1)
)
