"""Training on axial slices: 2:8 Dice and BCE, Adam, and early stopping."""

from zoo_core.training.recipe import STRONG, Augmentation, Loss, Patches, Recipe, Stage

PAPER = Recipe(
    architecture="pgrnet",
    patches=Patches(size=(160, 160, 1), batch=24, on_tumour=0, slices=True),
    augmentation=Augmentation(flip=0, scale=0, shift=0),
    loss=Loss(dice=0.2, bce=0.8),
    stages=(Stage(optimizer="adam", rate=1e-3, decay="poly"),),
    epochs=300,
    epoch_patches=155,
    validations=300,
    patience=50,
)

RELEASED = PAPER.changed(
    {"config": {"layout": "released", "priors": "released"}, "stages": {"0": {"rate": 3e-4}}}
)

COMPACT = Recipe(
    architecture="pgrnet",
    config={
        "widths": (16, 32, 64, 96, 160),
        "norm": "batch",
        "context": (-4, -2, 0, 2, 4),
        "head_bias": -3,
        "retention_levels": (2, 3),
        "key_width": 8,
        "roi_loss": 0.005,
        "floor": 0.5,
    },
    settings={"smallest": 16},
    patches=Patches(size=(144, 176, 12), batch=16, slices=True),
    augmentation=STRONG,
    loss=Loss(dice=0.2, bce=0.8),
    stages=(
        Stage(
            optimizer="muon",
            rate=3e-3,
            weight_decay=0.05,
            betas=(0.9, 0.99),
            warmup=0.02,
            decay="poly",
        ),
    ),
    clip_gradient=2,
    steps=12000,
    patience=3,
)
