"""Validation of nnU-Net's plans.json, and its translation to fields of `NnUNetConfig`."""

from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from zoo_core.checkpoints.foreign import Foreign
from zoo_core.errors import CheckpointError
from zoo_core.scans.normalisation import Preprocessing

# By normalization scheme and use_mask_for_norm.
NORMALISATIONS = {
    ("ZScoreNormalization", True): Preprocessing(),
    ("ZScoreNormalization", False): Preprocessing(over="box"),
    ("RescaleTo01Normalization", False): Preprocessing(scaling="minmax", over="box"),
}
ANISOTROPY_THRESHOLD = 3  # Above this spacing ratio, nnU-Net resamples slice by slice.
REORIENTING_READERS = ["SimpleITKIOWithReorient", "NibabelIOWithReorient"]  # to RAS
_RESAMPLING_KWARGS = {"is_seg": False, "order_z": 0, "force_separate_z": None}
# The values that inference reproduces, for each key of the plans that affects a prediction.
SUPPORTED_VALUES: dict[str, list[Any]] = {
    "image_reader_writer": ["SimpleITKIO", "NibabelIO", *REORIENTING_READERS],
    "label_manager": ["LabelManager"],
    "preprocessor_name": ["DefaultPreprocessor"],
    "resampling_fn_data": ["resample_data_or_seg_to_shape"],
    "resampling_fn_data_kwargs": [_RESAMPLING_KWARGS | {"order": 3}],
    "resampling_fn_probabilities": ["resample_data_or_seg_to_shape"],
    "resampling_fn_probabilities_kwargs": [_RESAMPLING_KWARGS | {"order": 1}],
    "UNet_class_name": ["PlainConvUNet", "ResidualEncoderUNet"],
    "network_class_name": [
        "dynamic_network_architectures.architectures.unet.PlainConvUNet",
        "dynamic_network_architectures.architectures.unet.ResidualEncoderUNet",
        "dynamic_network_architectures.architectures.residual_unet.ResidualEncoderUNet",
    ],
    "conv_op": ["torch.nn.modules.conv.Conv3d", "torch.nn.Conv3d"],
    "norm_op": [
        "torch.nn.modules.instancenorm.InstanceNorm3d",
        "torch.nn.InstanceNorm3d",
        "torch.nn.modules.batchnorm.BatchNorm3d",
        "torch.nn.BatchNorm3d",
    ],
    "norm_op_kwargs": [{"eps": 1e-5, "affine": True}],
    "nonlin": ["torch.nn.LeakyReLU", "torch.nn.modules.activation.LeakyReLU"],
    "nonlin_kwargs": [{"inplace": True}],
    "nonlin_first": [False],
}


def resolve_configuration(plans: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return the configuration `name`, merged with those that it inherits from."""
    configuration = plans["configurations"][name]
    if "inherits_from" not in configuration:
        return configuration
    return resolve_configuration(plans, configuration["inherits_from"]) | configuration


def check_trainer(source: Foreign, trainer_name: str) -> None:
    """Raise CheckpointError unless the trainer is known to build the network of the plans.

    A custom trainer can change layers that have no weights, which no file records.
    """
    built_in = files(__package__).joinpath("nnunet_trainers.txt").read_text().split()
    if (source.trainer or trainer_name) not in built_in:
        raise CheckpointError(
            f"{source.location}: {source.trainer or trainer_name!r} is not one of nnU-Net's U-Net "
            "trainers, so the network may differ from plans.json. If the trainer does not override "
            "build_network_architecture, pass --trainer nnUNetTrainer."
        )


def check_plans(source: Foreign, plans: Mapping[str, Any], configuration: dict[str, Any]) -> None:
    """Raise CheckpointError if inference would not reproduce this configuration of the plans."""
    if len(configuration["patch_size"]) != 3 or configuration.get("previous_stage"):
        raise CheckpointError(
            f"{source.location} is a 2D or cascade configuration. Import 3d_fullres instead."
        )
    architecture = configuration.get("architecture", {})
    settings = {**plans, **configuration, **architecture, **architecture.get("arch_kwargs", {})}
    for key, supported in SUPPORTED_VALUES.items():
        if key in settings and settings[key] not in supported:
            raise CheckpointError(
                f"The plans of {source.location} set {key} to {settings[key]!r}, so the masks "
                f"would differ from nnU-Net's. Supported: {', '.join(map(repr, supported))}."
            )
    spacing = configuration["spacing"]
    if max(spacing) / min(spacing) > ANISOTROPY_THRESHOLD:
        raise CheckpointError(
            f"{source.location} has the anisotropic spacing {spacing}. Above a ratio of "
            f"{ANISOTROPY_THRESHOLD}, nnU-Net works on the original slices, and zoo interpolates "
            "them, so the masks would differ. Predict with nnU-Net, and pass its masks to zoo."
        )


def get_preprocessing(source: Foreign, configuration: dict[str, Any]) -> Preprocessing:
    """Return the intensity normalisation, or raise CheckpointError if it is unsupported."""
    schemes = set(
        zip(configuration["normalization_schemes"], configuration["use_mask_for_norm"], strict=True)
    )
    if len(schemes) > 1 or not schemes <= NORMALISATIONS.keys():
        raise CheckpointError(
            f"{source.location} normalises with {sorted(schemes)}. Only ZScoreNormalization or "
            "RescaleTo01Normalization, the same for all channels, can be imported."
        )
    return NORMALISATIONS[schemes.pop()]


def get_architecture_fields(configuration: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of `NnUNetConfig` that describe the network's layers."""
    if "architecture" not in configuration:  # the layout up to nnU-Net 2.2
        encoder = configuration["n_conv_per_stage_encoder"]
        base_width = configuration["UNet_base_num_features"]
        max_width = configuration["unet_max_num_features"]
        return {
            "residual": configuration["UNet_class_name"] == "ResidualEncoderUNet",
            "widths": [min(base_width * 2**stage, max_width) for stage in range(len(encoder))],
            "kernels": configuration["conv_kernel_sizes"],
            "strides": configuration["pool_op_kernel_sizes"],
            "encoder": encoder,
            "decoder": configuration["n_conv_per_stage_decoder"],
        }
    architecture = configuration["architecture"]
    arguments = architecture["arch_kwargs"]
    return {
        "residual": architecture["network_class_name"].endswith(".ResidualEncoderUNet"),
        "widths": arguments["features_per_stage"],
        "kernels": arguments["kernel_sizes"],
        "strides": arguments["strides"],
        "encoder": arguments.get("n_blocks_per_stage") or arguments["n_conv_per_stage"],
        "decoder": arguments["n_conv_per_stage_decoder"],
        "bias": arguments.get("conv_bias", True),
    }
