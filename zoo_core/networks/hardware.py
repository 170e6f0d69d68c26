"""Selecting a device, a precision and a back end, and optimising a network for inference."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from zoo_core.errors import ZooError
from zoo_core.networks.int8 import Int8Conv, Int8Linear
from zoo_core.networks.norms import ChunkedGroupNorm

CHANNELS_LAST_BY_NDIM = {4: torch.channels_last, 5: torch.channels_last_3d}
# Types are compared exactly, because a subclass may do more: timm's norms include an activation.
FOLDABLE_PAIRS = {(nn.Conv2d, nn.BatchNorm2d), (nn.Conv3d, nn.BatchNorm3d)}
MIN_INT8_LINEAR_FEATURES = 256  # a smaller linear layer is no faster in int8


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """Return the device `name`, or raise `ZooError`. None or "auto" prefers CUDA to the CPU."""
    if name is None or name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.ones(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise ZooError(f"Cannot use the device {name!r} ({cause}). 'cpu' always works.") from None


def has_bf16(device: torch.device) -> bool:
    """Return True if `device` supports bf16 natively. Emulated bf16 is slower than fp32."""
    if device.type == "cpu":
        return torch.cpu.get_capabilities().get("avx512_bf16", False)
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def has_onednn(device: torch.device) -> bool:
    """Return True if `device` is a CPU and torch was built with oneDNN."""
    return device.type == "cpu" and torch.backends.mkldnn.is_available()


def has_int8(device: torch.device) -> bool:
    """Return True if `device` is an x86 CPU with AVX2 and oneDNN, as the int8 kernels require."""
    return has_onednn(device) and torch.cpu.get_capabilities().get("avx2", False)


def choose_precision(requested: str, device: torch.device, allow_int8: bool) -> str:
    """Return `requested`, or for "auto" the fastest supported one of "int8", "bf16" and "fp32".

    "auto" selects int8 only if `allow_int8`. Requesting unsupported int8 raises `ZooError`.
    """
    if requested == "int8" and not has_int8(device):
        raise ZooError("precision=int8 needs --device cpu and an x86 processor with AVX2.")
    if requested != "auto":
        return requested
    if allow_int8 and has_int8(device):
        return "int8"
    return "bf16" if has_bf16(device) else "fp32"  # Retention layers overflow in fp16.


def choose_backend(requested: str, device: torch.device, precision: str) -> str:
    """Return "onednn" (direct calls) or "torch". An unsupported request raises `ZooError`."""
    if requested == "onednn" and not has_onednn(device):
        raise ZooError("backend=onednn needs --device cpu and a torch build with oneDNN.")
    if requested == "torch" and precision == "int8":
        raise ZooError("precision=int8 needs backend=onednn.")
    return "onednn" if has_onednn(device) and requested != "torch" else "torch"


def tune(
    network: nn.Module, device: torch.device, precision: str = "fp32", backend: str = "auto"
) -> None:
    """Optimise `network` in place for inference. Its output changes only by rounding.

    Args:
        network: A module in evaluation mode. It cannot be trained or saved afterwards.
        device: The device that it will run on. The caller moves it there.
        precision: "fp32", "bf16" or "int8". For "bf16", the caller enables autocast.
        backend: "auto", "torch" or "onednn".
    """
    _fold_batch_norms(network)
    convert_to_channels_last(network)
    if device.type == "cpu":
        _replace_group_norms(network)
    # torch already dispatches every bf16 convolution to oneDNN.
    if choose_backend(backend, device, precision) != "onednn" or precision == "bf16":
        return
    if precision == "int8":
        _quantize_layers(network)
    # A shared module is replaced under each of its names.
    for name, module in list(network.named_modules(remove_duplicate=False)):
        if name and type(module) is nn.Conv3d and _has_explicit_zero_padding(module):
            network.set_submodule(name, OneDNNConv3d(module))


def convert_to_channels_last(network: nn.Module) -> None:
    """Convert the convolution weights in place, which makes the activations channels-last too."""
    for parameter in network.parameters():
        if memory_format := CHANNELS_LAST_BY_NDIM.get(parameter.ndim):
            parameter.data = parameter.data.contiguous(memory_format=memory_format)


class OneDNNConv3d(nn.Conv3d):
    """A replacement for the zero-padded `conv` that shares its parameters and always calls oneDNN.

    For a single small volume, such as a tumour's bounding box, torch would use im2col instead,
    which needs 27 times the memory and runs at a third of the speed.
    """

    def __init__(self, conv: nn.Conv3d) -> None:
        names = ("kernel_size", "stride", "padding", "dilation", "groups")
        geometry = {name: getattr(conv, name) for name in names}
        super().__init__(conv.in_channels, conv.out_channels, **geometry, device="meta")
        self.weight, self.bias = conv.weight, conv.bias
        self.train(conv.training)

    def forward(self, x: Tensor) -> Tensor:
        """Convolve `x`. An input without a batch axis falls back to torch."""
        if x.ndim != 5:
            return super().forward(x)
        padding: Any = self.padding
        return torch.mkldnn_convolution(
            x, self.weight, self.bias, padding, self.stride, self.dilation, self.groups
        )


def _list_sequentials(network: nn.Module) -> list[nn.Sequential]:
    return [module for module in network.modules() if type(module) is nn.Sequential]


def _fold_batch_norms(network: nn.Module) -> None:
    """Fold each batch norm into the convolution that precedes it in an `nn.Sequential`."""
    for layers in _list_sequentials(network):
        for index in range(1, len(layers)):
            conv: Any = layers[index - 1]
            norm: Any = layers[index]
            if (type(conv), type(norm)) in FOLDABLE_PAIRS:
                layers[index - 1], layers[index] = fuse_conv_bn_eval(conv, norm), nn.Identity()


def _replace_group_norms(network: nn.Module) -> None:
    """Replace each affine group norm by a chunked one, which is in-place after a convolution."""
    for name, module in list(network.named_modules(remove_duplicate=False)):
        if name and type(module) is nn.GroupNorm and module.affine:
            network.set_submodule(name, ChunkedGroupNorm(module))
    for layers in _list_sequentials(network):
        for conv, norm in itertools.pairwise(layers):
            if type(conv) in (nn.Conv2d, nn.Conv3d) and type(norm) is ChunkedGroupNorm:
                norm.inplace = True


def _has_explicit_zero_padding(conv: nn.Conv2d | nn.Conv3d) -> bool:
    return conv.padding_mode == "zeros" and not isinstance(conv.padding, str)


def _quantize_layers(network: nn.Module) -> None:
    """Quantise the layers that int8 accelerates: large linear layers and spatial convolutions."""
    for name, module in list(network.named_modules()):
        if type(module) is nn.Linear and min(module.weight.shape) >= MIN_INT8_LINEAR_FEATURES:
            network.set_submodule(name, Int8Linear(module))
        elif (
            type(module) in (nn.Conv2d, nn.Conv3d)
            and _has_explicit_zero_padding(module)
            and module.groups == 1
            and max(module.kernel_size) > 1
        ):
            network.set_submodule(name, Int8Conv(module))
