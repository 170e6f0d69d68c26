"""The hooks of the example plugin. This module must not import torch."""

from zoo_core.hookspecs import Spec, hookimpl


@hookimpl
def zoo_architectures() -> list[Spec]:
    return [Spec("segresnet", f"{__name__}.model:SegResNet", "MONAI's residual 3D U-Net")]


@hookimpl
def zoo_recipes() -> list[Spec]:
    return [Spec("segresnet", f"{__name__}.model:RECIPE", "SegResNet with Dice and BCE")]


@hookimpl
def zoo_samplers() -> list[Spec]:
    return [Spec("multistep", f"{__name__}.sampler:Multistep", "A second-order ODE solver")]


@hookimpl
def zoo_aggregators() -> list[Spec]:
    return [Spec("trimmed-mean", f"{__name__}.aggregator:TrimmedMean", "A mean without outliers")]
