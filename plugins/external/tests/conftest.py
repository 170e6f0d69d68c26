"""Fixtures that write small models in the layouts of nnU-Net and MONAI, and a phantom case."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
from dynamic_network_architectures.architectures import unet
from monai.networks import nets
from torch import nn

from zoo_core.testing import write_phantom

ORDER = ("flair", "t1", "t1ce", "t2")


@pytest.fixture(scope="session")
def case(tmp_path_factory):
    return write_phantom(tmp_path_factory.mktemp("cases") / "BraTS2021_90001", shape=(44, 52, 37))


def perturb_and_round(network):
    """Randomise biases and norm scales, and round to fp16, which a checkpoint stores exactly."""
    for parameter in network.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter) * (parameter.ndim == 1)
    return network.half().float().eval()


def save_nnunet_safetensors(content, path):
    """Write the format of nnU-Net 2.9, in which aliased tensors are stored once."""
    tensors, name_by_address, items = {}, {}, []
    for key, tensor in content["network_weights"].items():
        name = name_by_address.setdefault(tensor.data_ptr(), key)
        tensors[name] = tensor
        items.append([key, {"$type": "tensor", "name": name}])
    device = {"$type": "torch.device", "value": "cpu"}
    state = {
        "network_weights": {"$type": "OrderedDict", "items": items, "attributes": {}},
        "init_args": content["init_args"] | {"device": device},
        "logging": {"dice": {"$type": "numpy_list", "dtype": "float32", "values": [0.5]}},
        "trainer_name": content.get("trainer_name", "nnUNetTrainer"),
        "inference_allowed_mirroring_axes": {
            "$type": "tuple",
            "items": content.get("inference_allowed_mirroring_axes", []),
        },
    }
    state_bytes = list(json.dumps(state).encode())
    tensors["__nnunet_checkpoint_state__"] = torch.tensor(state_bytes, dtype=torch.uint8)
    metadata = {"format": '"nnunetv2-checkpoint"', "format_version": content.get("version", "1")}
    safetensors.torch.save_file(tensors, path, metadata)


@pytest.fixture
def write_nnunet(tmp_path):
    """Return a function that writes an nnU-Net model, and returns its directory and networks."""

    def write(
        residual=False, folds=1, dataset=(), plans=(), configuration=(), saved=(), suffix=".pth"
    ):
        torch.manual_seed(0)
        labels = {"background": 0, "edema": 1, "non-enhancing tumor": 2, "enhancing tumour": 3}
        dataset = {"channel_names": dict(enumerate(ORDER)), "labels": labels} | dict(dataset)
        arguments = {
            "n_stages": 3,
            "features_per_stage": [4, 8, 8],
            "kernel_sizes": [[1, 3, 3], [3, 3, 3], [3, 3, 3]],
            "strides": [[1, 1, 1], [2, 2, 2], [1, 2, 2]],
            "n_blocks_per_stage" if residual else "n_conv_per_stage": [1, 2, 2],
            "n_conv_per_stage_decoder": [1, 2],
            "conv_bias": True,
            "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        }
        network_class = unet.ResidualEncoderUNet if residual else unet.PlainConvUNet
        full_resolution = {
            "patch_size": [32, 32, 40],
            "spacing": [1.0, 1.0, 1.0],
            "normalization_schemes": ["ZScoreNormalization"] * 4,
            "use_mask_for_norm": [True] * 4,
            "architecture": {
                "network_class_name": f"{network_class.__module__}.{network_class.__name__}",
                "arch_kwargs": arguments,
            },
        } | dict(configuration)
        plans = {
            "dataset_name": "Dataset001_Glioma",
            "image_reader_writer": "SimpleITKIO",
            "transpose_forward": [0, 1, 2],
            "configurations": {
                "3d_fullres": full_resolution,
                "ours": {"inherits_from": "3d_fullres"},
            },
        } | dict(plans)
        directory, networks = tmp_path / "nnunet", []
        for fold in range(folds):
            layers = {"conv_op": nn.Conv3d, "norm_op": nn.InstanceNorm3d, "nonlin": nn.LeakyReLU}
            outputs = len(dataset["labels"]) - ("regions_class_order" in dataset)
            network = perturb_and_round(
                network_class(4, num_classes=outputs, **arguments, **layers)
            )
            mean_logits = network(torch.randn(1, 4, 8, 8, 8)).mean((0, 2, 3, 4))
            network.decoder.seg_layers[-1].bias.data -= mean_logits  # every class is predicted
            networks.append(network.half().float())
            (directory / f"fold_{fold}").mkdir(parents=True, exist_ok=True)
            content = {
                "network_weights": networks[-1].state_dict(),
                "init_args": {"configuration": "ours", "device": torch.device("cpu")},
                "logging": {"dice": [np.float32(0.5), np.float64(0.6)], "per_class": np.ones(2)},
            }
            save = torch.save if suffix == ".pth" else save_nnunet_safetensors
            save(content | dict(saved), directory / f"fold_{fold}/checkpoint_final{suffix}")
        (directory / "plans.json").write_text(json.dumps(plans))
        (directory / "dataset.json").write_text(json.dumps(dataset))
        return directory, networks

    return write


@pytest.fixture
def write_bundle(tmp_path):
    """Return a function that writes a MONAI bundle, and returns its directory and network."""

    def write(
        name="SegResNet", arguments=None, transforms=(), outputs=("TC", "WT", "ET"), **sections
    ):
        torch.manual_seed(0)
        arguments = {"in_channels": 4, "out_channels": len(outputs)} | (
            arguments or {"init_filters": 8}
        )
        network = perturb_and_round(getattr(nets, name)(**arguments))
        normalize = {"_target_": "NormalizeIntensityd", "nonzero": True, "channel_wise": True}
        transforms = [{"_target_": "LoadImaged"}, *transforms, normalize]
        config = {
            "imports": ["$import glob"],
            "sizes": {"window": [48, 56, 40]},
            "network_def": {"_target_": name, **arguments},
            "network": "$@network_def.to(@device)",
            "preprocessing": {
                "_target_": "Compose",
                "transforms": [transform | {"keys": "image"} for transform in transforms],
            },
            "inferer": {"_target_": "SlidingWindowInferer", "roi_size": "@sizes#window"},
        }
        names = {"inputs": ("FLAIR", "T1", "T1c", "T2"), "outputs": outputs}
        formats = {
            direction: {"x": {"channel_def": dict(enumerate(n))}} for direction, n in names.items()
        }
        directory = tmp_path / "bundle"
        for subdirectory in ("configs", "models"):
            (directory / subdirectory).mkdir(parents=True, exist_ok=True)
        (directory / "configs/inference.json").write_text(json.dumps(config | sections))
        (directory / "configs/metadata.json").write_text(
            json.dumps({"network_data_format": formats})
        )
        torch.save(network.state_dict(), directory / "models/model.pt")
        return directory, network

    return write
