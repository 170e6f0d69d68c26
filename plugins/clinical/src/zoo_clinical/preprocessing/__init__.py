"""Hooks for registration and brain extraction. Their targets are imported on first use."""

from zoo_core.hookspecs import Spec, hookimpl


@hookimpl
def zoo_preparers() -> list[Spec]:
    return [
        Spec("rigid", f"{__name__}.registration:RigidRegistration", "Registers the sequences"),
        Spec(
            "brain", f"{__name__}.brain_extraction:NetworkExtraction", "Finds the brain in a head"
        ),
    ]


@hookimpl
def zoo_architectures() -> list[Spec]:
    return [Spec("brain-unet", f"{__name__}.network:BrainNet", "The brain extractor's small U-Net")]


@hookimpl
def zoo_recipes() -> list[Spec]:
    return [Spec("brain-extractor", f"{__name__}.recipe:BRAIN", "Trains the brain extractor")]
