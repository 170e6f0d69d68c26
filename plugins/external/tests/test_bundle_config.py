"""References and transform names in a MONAI bundle's config."""

import json
from types import SimpleNamespace

import pytest

from zoo_core.errors import CheckpointError
from zoo_external.bundle_config import BundleConfig


def make_config(**sections):
    source = SimpleNamespace(
        files=["configs/inference.json"],
        location="bundle",
        read=lambda *names, limit: json.dumps(sections),
    )
    return BundleConfig(source)


@pytest.mark.parametrize("value", [["@a"], {"_target_": "Compose", "transforms": "@a"}])
def test_cycle_through_container_is_rejected(value):
    with pytest.raises(CheckpointError, match="circular"):
        make_config(a=value).resolve("@a")
    with pytest.raises(CheckpointError, match="circular"):
        list(make_config(a=value).iter_transforms("@a"))


@pytest.mark.parametrize("reference", ["@missing", "@#a", "@a#1", "@a#key", "@a#0#key"])
def test_unresolvable_reference_is_named(reference):
    with pytest.raises(CheckpointError, match=f"reference '{reference}'"):
        make_config(a=[1]).resolve(reference)


@pytest.mark.parametrize("suffix", ["", "d", "D", "Dict"])
def test_only_dictionary_suffix_is_removed(suffix):
    ((name, _),) = make_config().iter_transforms({"_target_": f"SpatialPad{suffix}"})
    assert name == "SpatialPad"
