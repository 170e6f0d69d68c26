"""The peers' networks, from their own packages. Their weights are random, which costs the same."""

from collections.abc import Iterator

import torch
from torch import nn

import zoo  # noqa: F401  # gives the peers the same allocator as ours
from harness import Row, Setup, measure_seconds

BUNDLE_TITLE = "MONAI's BraTS bundle, one forward pass"
BUNDLE_SHAPE, NNUNET_WINDOW = (240, 240, 160), (128, 128, 128)


def time_forward_pass(network: nn.Module, shape: tuple[int, ...], device: str) -> float:
    """Return the seconds of one warm pass over a four-channel image of `shape`."""
    network, image = network.eval().to(device), torch.randn(1, 4, *shape, device=device)
    with torch.inference_mode(), torch.autocast("cuda", enabled=device != "cpu"):
        return measure_seconds(lambda: network(image).sum().item(), repeats=2, warm_up=True)


def create_bundle_network() -> nn.Module:
    """Return the SegResNet of MONAI's BraTS bundle."""
    from monai.networks.nets import SegResNet

    return SegResNet(
        blocks_down=(1, 2, 2, 4),
        blocks_up=(1, 1, 1),
        init_filters=16,
        in_channels=4,
        out_channels=3,
    )


def time_bundle(setup: Setup) -> Iterator[Row]:
    """Time the bundle's network on a whole scan."""
    yield Row(BUNDLE_TITLE, time_forward_pass(create_bundle_network(), BUNDLE_SHAPE, setup.device))


def time_nnunet(setup: Setup) -> Iterator[Row]:
    """Estimate nnU-Net's time for a scan from that of one sliding window."""
    from dynamic_network_architectures.architectures.unet import PlainConvUNet

    network = PlainConvUNet(
        input_channels=4,
        n_stages=6,
        features_per_stage=(32, 64, 128, 256, 320, 320),
        conv_op=nn.Conv3d,
        kernel_sizes=3,
        strides=(1, 2, 2, 2, 2, 2),
        n_conv_per_stage=2,
        num_classes=3,
        n_conv_per_stage_decoder=2,
        conv_bias=True,
        norm_op=nn.InstanceNorm3d,
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
    )
    window_seconds = time_forward_pass(network, NNUNET_WINDOW, setup.device)
    yield Row(
        "nnU-Net, one fold, no mirroring", 8 * window_seconds, note="estimate: 8 × one timed window"
    )
