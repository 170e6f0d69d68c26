import json
import sys

import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.inferers import sliding_window_inference

import zoo
from zoo.datasets.discovery import resolve_single_case
from zoo.prediction.model import NetworkModel
from zoo_core.images.overlap import compute_dice
from zoo_core.networks import layers
from zoo_core.testing.random_checkpoint import untrained

needs_onnxruntime = pytest.mark.skipif(
    sys.version_info >= (3, 15), reason="onnxruntime has no build for Python 3.15"
)


def make_noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("name", ["diffbts-brats21", "choquet-brats21", "pgrnet-brats21"])
@torch.no_grad()
def test_module_is_deterministic_and_matches_predict(name, phantom, monkeypatch):
    monkeypatch.setattr(layers, "SLAB_VOXELS", 30_000)
    model = zoo.load(name, device="cpu")
    module, result = model.module(), model.predict(resolve_single_case(phantom))
    image = torch.from_numpy(module.preprocessing(result.scan))[None]
    actual = module(MetaTensor(image))
    assert torch.equal(actual, module(image))
    assert actual.shape == (1, 3, *image.shape[2:])
    assert compute_dice(actual[0, 0].numpy() > 0.5, result.masks["wt"]) > 0.95
    batch_norm_types = (torch.nn.BatchNorm2d, torch.nn.BatchNorm3d)
    assert any(isinstance(layer, batch_norm_types) for layer in module.modules())


def test_module_supports_sliding_windows_and_backpropagation():
    module = zoo.load("diffbts-brats21").module()
    actual = sliding_window_inference(MetaTensor(make_noise(1, 4, 20, 20, 30)), 20, 2, module)
    actual.sum().backward()
    assert actual.shape == (1, 3, 20, 20, 30)
    assert all(parameter.grad is not None for parameter in module.parameters())


@needs_onnxruntime
@pytest.mark.parametrize(
    ("recipe", "config"),
    [("diffbts", {"widths": (4, 8), "overview": True}), ("choquet-width", {"width": 2})],
)
def test_onnx_matches_the_module_at_any_shape(tmp_path, recipe, config):
    import onnxruntime

    model = NetworkModel(untrained(recipe, config=config | {"head_bias": 0}), "cpu")
    session = onnxruntime.InferenceSession(zoo.export(model, tmp_path / "model.onnx"))
    for image in (make_noise(1, 4, 32, 32, 32), make_noise(3, 4, 21, 40, 18)):
        (actual,) = session.run(None, {"images": image.numpy()})
        assert np.allclose(actual, model.module()(image).detach(), atol=1e-3)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["sequences"]) == ["t1", "t1ce", "t2", "flair"]
    assert json.loads(metadata["normalisation"])["scaling"] == "zscore"


def test_export_without_onnxruntime_names_the_extra_and_python_version(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(zoo.ZooError, match=r"\[onnx\].*Python 3\.14"):
        zoo.export("diffbts-brats21", tmp_path / "model.onnx")


@needs_onnxruntime
def test_export_keeps_a_file_that_zoo_did_not_write(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(b"another tool's model")
    with pytest.raises(zoo.ZooError, match=r"model\.onnx"):
        zoo.export("diffbts-brats21", path)
    assert path.read_bytes() == b"another tool's model"


@needs_onnxruntime
def test_export_rejects_data_dependent_control_flow(tmp_path):
    with pytest.raises(zoo.ZooError, match="cannot be exported"):
        zoo.export("pgrnet-brats21", tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
