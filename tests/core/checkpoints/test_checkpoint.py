"""Reading and writing checkpoint directories, and resolving a checkpoint's name."""

import errno
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from zoo_core.checkpoints.checkpoint import Checkpoint
from zoo_core.checkpoints.config import Config, Network
from zoo_core.checkpoints.sources import fetch, fetch_registered_model
from zoo_core.checkpoints.weights import pack, unpack
from zoo_core.errors import CheckpointError, PluginError, ZooError
from zoo_core.hookspecs import ModelSpec
from zoo_core.testing import untrained


def read_tree(directory):
    paths = directory.rglob("*")
    return {p.relative_to(directory).as_posix(): p.is_file() and p.read_bytes() for p in paths}


def test_nested_ensemble_round_trips(network, other_network, make_ensemble, tmp_path):
    ensemble = make_ensemble(inner=make_ensemble(a=network, b=other_network), c=network)
    ensemble.write(tmp_path / "new" / "team")
    loaded = fetch(tmp_path / "new" / "team")
    assert loaded == ensemble and loaded.digest == ensemble.digest


def test_weights_are_fp16_unless_they_overflow():
    layer = torch.nn.BatchNorm1d(1)
    layer.running_var.fill_(1e6)
    header = pack(layer).decode("latin-1")
    assert '"weight":{"dtype":"F16"' in header and '"running_var":{"dtype":"F32"' in header


def test_digest_is_stable_when_fields_are_added():
    stored = {
        "name": "pinned",
        "network": {
            "architecture": "a",
            "plugin": "p",
            "config": {"width": 8},
            "settings": {},
            "preprocessing": {"scaling": "zscore", "clip": [1, 99]},
        },
        "accepts": [["t1", "t1ce", "t2", "flair"]],
    }

    class LaterNetwork(Network):
        added: int = 3

    class LaterConfig(Config):
        network: LaterNetwork

    digests = {
        Checkpoint(schema.parse(stored), b"weights").digest for schema in (Config, LaterConfig)
    }
    assert digests == {"d649466262960fa853f012a88fb000a439a404b58569951c71dea20a8b55fb42"}


def test_digest_covers_only_fields_that_affect_predictions(network, other_network, make_ensemble):
    def get_digest(**changes):
        return replace(network, config=network.config.changed(changes)).digest

    assert get_digest(name="other", about={"summary": "Reworded"}) == network.digest
    assert get_digest(network={"settings": {"steps": 2}}) != network.digest
    assert get_digest(network={"preprocessing": {"scaling": "minmax"}}) != network.digest
    assert replace(network, weights=other_network.weights).digest != network.digest
    assert make_ensemble(a=network).digest != make_ensemble(a=other_network).digest


def test_overwrite_removes_stale_files_and_keeps_user_files(
    network, other_network, make_ensemble, directory
):
    (directory / "notes.txt").write_bytes(b"mine")
    for number, replacement in enumerate(
        (
            make_ensemble(a=make_ensemble(x=other_network), b=network),
            make_ensemble(a=other_network),
            other_network,
        )
    ):
        replacement.write(directory)
        replacement.write(empty_directory := directory.parent / str(number))
        assert read_tree(directory) == read_tree(empty_directory) | {"notes.txt": b"mine"}


def test_full_disk_leaves_existing_files_unchanged(
    network, other_network, make_ensemble, directory, monkeypatch
):
    before, write = read_tree(directory.parent), Path.write_bytes

    def write_until_full(path, data):
        if data == network.weights:
            write(path, data[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    monkeypatch.setattr(Path, "write_bytes", write_until_full)
    for target in (directory, directory.parent / "new"):
        with pytest.raises(CheckpointError, match="No space left"):
            make_ensemble(a=other_network, b=network).write(target)
    assert read_tree(directory.parent) == before


def test_write_to_empty_working_directory(network, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    network.write(Path())
    assert fetch(".") == network


def test_write_rejects_non_checkpoint_destination(network, make_ensemble, directory, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    (directory / "members").symlink_to(tmp_path)
    before = read_tree(tmp_path)
    for target in (tmp_path, tmp_path / "README.md", directory):
        with pytest.raises(CheckpointError, match="directory"):
            make_ensemble(a=network).write(target)
    assert read_tree(tmp_path) == before


def test_write_enforces_read_limits(network, make_ensemble, directory):
    with pytest.raises(CheckpointError, match="nested"):
        make_ensemble(a=make_ensemble(a=make_ensemble(a=make_ensemble(a=network)))).write(directory)
    assert fetch(directory) == network


@pytest.mark.parametrize(
    ("name", "error_class", "message"),
    [
        ("difbts-brats21", PluginError, "Unknown model.*Did you mean 'diffbts-brats21'"),
        ("modle", CheckpointError, "no directory 'modle'. Did you mean 'model'"),
        ("./difbts-brats21", CheckpointError, "no directory.*Check the path"),
        (Path("best"), CheckpointError, "no directory 'best'"),
        ("run/bset", CheckpointError, r"no directory 'run/bset'. Check the path\.$"),
        ("diffbts-brats21/", CheckpointError, "pass only its name"),
        ("lab/model", CheckpointError, "write hf:lab/model"),
        ("https://huggingface.co/lab/model/tree/main", CheckpointError, r"as hf:lab/model\.$"),
        ("run", CheckpointError, "training run. Its model is run/best"),
        ("new-run", CheckpointError, "no model yet"),
        ("model/model.safetensors", CheckpointError, "is a file"),
        (".", CheckpointError, "not a zoo checkpoint"),
        ("", PluginError, "Unknown model"),
        ("~nobody-here/model", CheckpointError, "no directory"),
        ("x" * 300 + "/y", CheckpointError, "no directory"),
        ("hf:model", CheckpointError, "hf:owner/repo"),
        ("hf:lab/model@", CheckpointError, "hf:owner/repo"),
        ("hf:lab/model@../../x", CheckpointError, "hf:owner/repo"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_not_found_error_suggests_correction(
    name, error_class, message, network, directory, monkeypatch
):
    monkeypatch.chdir(directory.parent)
    network.write(Path("run/best"))
    Path("new-run").mkdir()
    Path("new-run/state.pt").touch()
    with pytest.raises(error_class, match=message):
        fetch(name)


def test_registered_directory_is_verified(network, directory):
    assert (
        fetch_registered_model(ModelSpec("mine", directory, sha256=network.digest)).checkpoint
        == network
    )
    for spec in (
        ModelSpec("mine", directory, sha256="0" * 64),
        ModelSpec("mine", directory / "gone"),
    ):
        with pytest.raises(ZooError, match="Reinstall its plugin"):
            fetch_registered_model(spec)


def test_unpack_rejects_ensemble(network, make_ensemble):
    with pytest.raises(CheckpointError, match="one of its members"):
        unpack(make_ensemble(a=network))


def test_loading_imports_no_unneeded_module(network, other_network, make_ensemble, tmp_path):
    slices = untrained("pgrnet", config={"widths": (4, 4, 8, 8, 8)})
    make_ensemble(a=network, b=other_network, c=slices).write(tmp_path)
    script = """
import json, sys, zoo
from zoo_core.checkpoints.sources import fetch
slow_modules = {"torch", "torch._dynamo", "sympy", "huggingface_hub", "timm"}
get_imported = lambda: sorted(slow_modules & {*sys.modules})
fetch(sys.argv[1])
fetched = get_imported()
zoo.load(sys.argv[1], device="cpu")
print(json.dumps([fetched, get_imported()]))
"""
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path])
    assert json.loads(output) == [[], ["torch"]]
