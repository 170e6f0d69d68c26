"""Checkpoints of format 1, as the first release wrote them."""

import hashlib
import json

import pytest
import safetensors.torch
import torch

import zoo
from zoo_core.checkpoints.sources import fetch

# The configs that the release wrote, except for whitespace, and the digests that it computed.
ENSEMBLE_CONFIG = """
{ "format_version": 1, "name": "team", "network": null, "ensemble": { "members": [ "a" ],
"stand_ins": [], "aggregator": "mean", "plugin": "glioma-zoo", "options": {}, "fitted_on": [] },
"accepts": [ [ "t1", "t1ce", "t2", "flair" ] ], "trained_on": [], "history": [], "scores": [],
"about": { "summary": "", "license": "other", "credit": [], "paper": "" } }
"""
MEMBER_CONFIG = """
{ "format_version": 1, "name": "untrained", "network": { "architecture": "shuffle-unet", "plugin":
"glioma-zoo-choquet-ensemble", "config": { "width": 2, "merge": "channel-shuffle", "pool": "max",
"norm": "batch", "upsampling": "nearest", "head_bias": -3.0 }, "settings": { "fast": true,
"coarse": true, "window": null, "overlap": 0.5 }, "preprocessing": { "scaling": "zscore", "clip":
null } }, "ensemble": null, "accepts": [ [ "t1", "t1ce", "t2", "flair" ], [ "t1ce", "t2", "flair"
], [ "t1", "t2", "flair" ], [ "t1", "t1ce", "flair" ], [ "t1", "t1ce", "t2" ] ], "trained_on": [
"0123456789abcdef" ], "history": [ { "command": "zoo train", "recipe": {}, "cases": 2, "steps": 3,
"minutes": 0.1, "hardware": "CPU" } ], "scores": [ { "sequences": [ "t1", "t1ce", "t2", "flair" ],
"cases": 1, "dice": { "wt": 0.5, "tc": 0.4, "et": 0.3 } } ], "about": { "summary": "", "license":
"other", "credit": [], "paper": "" } }
"""
ENSEMBLE_DIGEST = "19f65678f76e5eabdc49c05a9ff5858138b046475257df3f1cdf04b719086505"
MEMBER_DIGEST = "0aedc4fd0628175e873c791bf309fce32850d740c994703a9bb09c8cbd7e3963"


@pytest.fixture
def released(other_network, tmp_path):
    member = tmp_path / "team/members/a"
    member.mkdir(parents=True)
    (tmp_path / "team/config.json").write_text(ENSEMBLE_CONFIG)
    (member / "config.json").write_text(MEMBER_CONFIG)
    ones = {k: torch.ones_like(v) for k, v in safetensors.torch.load(other_network.weights).items()}
    safetensors.torch.save_file(ones, member / "model.safetensors")
    return tmp_path / "team"


def test_format_1_loads_with_unchanged_digest(released):
    ensemble = fetch(released)
    assert (ensemble.digest, ensemble.members[0].digest) == (ENSEMBLE_DIGEST, MEMBER_DIGEST)
    assert zoo.load(released, device="cpu").identity["weights"] == ENSEMBLE_DIGEST


def test_resaving_adds_weights_hash_and_keeps_digest(released):
    fetch(released).write(released)
    stored = json.loads((released / "members/a/config.json").read_text())
    weights = (released / "members/a/model.safetensors").read_bytes()
    assert stored["weights_sha256"] == hashlib.sha256(weights).hexdigest()
    assert stored["format_version"] == 2  # for which the first release says "Upgrade glioma-zoo"
    assert fetch(released).digest == ENSEMBLE_DIGEST
