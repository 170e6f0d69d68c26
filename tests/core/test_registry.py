import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from zoo_core.errors import PluginError, ZooError
from zoo_core.hookspecs import ModelSpec, Spec, hookimpl
from zoo_core.options import parse_assignments
from zoo_core.registry import Registry
from zoo_core.training.recipe import get_recipe


def make_entry_point(name, load=None, **hooks):
    module = SimpleNamespace(
        **{hook: hookimpl(lambda specs=specs: specs) for hook, specs in hooks.items()}
    )
    return SimpleNamespace(name=name, dist=None, load=load or (lambda: module))


VALID_PLUGIN = make_entry_point(
    "good", zoo_models=[ModelSpec("alpha-one", "a", rank=1), ModelSpec("beta", "b")]
)


@pytest.mark.parametrize(
    "broken",
    [
        make_entry_point("bad", load=lambda: 1 / 0),
        make_entry_point("bad", zoo_models=["a name alone"]),
        make_entry_point("bad", zoo_model=[]),
    ],
)
def test_broken_plugin_is_reported_and_others_load(broken):
    registry = Registry([broken, VALID_PLUGIN])
    assert list(registry.broken) == ["bad"]
    assert registry.get_recommended_model().name == "alpha-one"
    with pytest.raises(PluginError, match="Plugin bad is broken"):
        registry.get_entry("model", "gamma")


def test_duplicate_name_error_lists_both_plugins():
    registry = Registry(
        [VALID_PLUGIN, make_entry_point("other", zoo_models=[ModelSpec("beta", "c")])]
    )
    with pytest.raises(PluginError, match="both good and other"):
        registry.get_entry("model", "beta")
    assert registry.get_entry("model", "alpha-one").plugin == "good"


def test_unknown_name_error_suggests_the_closest_match():
    with pytest.raises(PluginError, match="Did you mean 'alpha-one'"):
        Registry([VALID_PLUGIN]).get_entry("model", "alpha-on")


def test_import_error_names_the_plugin():
    registry = Registry([make_entry_point("lazy", zoo_samplers=[Spec("x", "no_such_module:X")])])
    with pytest.raises(PluginError, match="Plugin lazy cannot load its sampler 'x'"):
        registry.resolve("sampler", "x")


def test_listing_imports_neither_torch_nor_numpy():
    script = (
        "import sys, zoo, zoo.cli; assert 'diffbts-brats21' in zoo.list_models();"
        "zoo.cli.app(['list', '--json'], standalone_mode=False);"
        "assert not {'torch', 'numpy'} & set(sys.modules)"
    )
    listed = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert listed["recommended"] == "diffbts-brats21"
    assert {"ddim", "ebg"} <= {sampler["name"] for sampler in listed["samplers"]}


def test_options_are_changed_by_dotted_names():
    changes = parse_assignments(
        ["stages.0.rate=1e-4", "patches.size=[32,32,32]", "config.norm=instance"]
    )
    recipe = get_recipe("diffbts").changed(changes)
    assert (recipe.stages[0].rate, recipe.stages[0].optimizer) == (1e-4, "muon")
    assert (recipe.patches.size, recipe.patches.batch) == ((32, 32, 32), 4)
    assert recipe.config["norm"] == "instance"
    with pytest.raises(ZooError, match="Did you mean 'steps'"):
        recipe.changed(parse_assignments(["stps=3"]))
