"""Reading another framework's weight files without executing code from them."""

import io
import json
import pickle
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from zoo_core.checkpoints.foreign import Foreign
from zoo_core.checkpoints.serialization import read_safetensors_metadata, validate_weights
from zoo_core.errors import CheckpointError

MAX_TEXT_BYTES = 4 * 2**20
MAX_WEIGHT_BYTES = 4 * 2**30
# The training logs in a pickled checkpoint refer to these. They are not needed.
NUMPY_GLOBALS = (
    "numpy.dtype",
    "numpy.ndarray",
    "numpy.core.multiarray.scalar",
    "numpy.core.multiarray._reconstruct",
    "numpy._core.multiarray.scalar",
    "numpy._core.multiarray._reconstruct",
)
NNUNET_FORMAT = {"format": '"nnunetv2-checkpoint"', "format_version": "1"}  # values are JSON
NNUNET_STATE_TENSOR = "__nnunet_checkpoint_state__"


class _Placeholder:
    """Replaces `NUMPY_GLOBALS` during unpickling, and discards its arguments."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


def load_torch_file(source: Foreign, name: str) -> Any:
    """Load the `torch.save` file `name`. Anything but tensors and plain values is an error."""
    data = io.BytesIO(source.read(name, limit=MAX_WEIGHT_BYTES))
    try:
        with torch.serialization.safe_globals([(_Placeholder, path) for path in NUMPY_GLOBALS]):
            return torch.load(data, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise CheckpointError(
            f"{name} of {source.location} is corrupt, or holds Python objects, and loading those "
            "could run code. Ask its author for a plain state dict."
        ) from None


def load_nnunet_safetensors(source: Foreign, name: str) -> dict[str, Any]:
    """Load the file `name`, which nnU-Net 2.9 or later wrote, as the dict that its trainer saved.

    One uint8 tensor holds that dict as JSON. Objects with a "$type" key stand for tensors, tuples
    and dicts. Other tagged values, such as the training log, are not decoded.
    """
    data = source.read(name, limit=MAX_WEIGHT_BYTES)
    validate_weights(data, f"{source.location}/{name}")
    metadata = read_safetensors_metadata(data)
    if not NNUNET_FORMAT.items() <= metadata.items():
        raise CheckpointError(
            f"{name} of {source.location} has the format {metadata.get('format')!r}, version "
            f"{metadata.get('format_version')!r}. Only nnunetv2-checkpoint version 1 is supported."
        )
    tensors = safetensors.torch.load(data)

    def decode_object(value: dict[str, Any]) -> Any:
        match value.get("$type"):
            case "tensor":
                return tensors[value["name"]]
            case "tuple":
                return tuple(value["items"])
            case "dict" | "OrderedDict":
                return {str(key): item for key, item in value["items"]}
        return value

    return json.loads(tensors[NNUNET_STATE_TENSOR].numpy().tobytes(), object_hook=decode_object)


def prefix_state_dict(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Prefix each key with "network.", and remove the prefixes of DDP and `torch.compile`."""
    return {
        "network." + name.removeprefix("module.").removeprefix("_orig_mod."): tensor
        for name, tensor in state.items()
    }
