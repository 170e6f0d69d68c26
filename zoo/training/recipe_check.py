"""The contract check for recipes, which `zoo_core.testing.check_recipe` delegates to."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch

from zoo.prediction.loading import load
from zoo.training.api import train
from zoo.training.optimizers import make_optimizer
from zoo_core.networks.tiling import round_up
from zoo_core.registry import installed
from zoo_core.testing.contracts import IMAGE_SIZE
from zoo_core.testing.phantom import write_phantom
from zoo_core.training.initialization import initialize_network
from zoo_core.training.recipe import Recipe


def check_recipe(name: str, **changes: Any) -> None:
    """Validate the recipe `name`, then train it with `changes` for two steps and predict."""
    recipe = installed().resolve("recipe", name)
    assert isinstance(recipe, Recipe), f"{name} must be an instance of Recipe"
    Recipe.parse(json.loads(recipe.model_dump_json()))
    with torch.device("meta"):
        multiple = initialize_network(recipe, None)[0].multiple
    for stage in recipe.stages:
        make_optimizer(torch.nn.Linear(2, 2), stage)

    size = [min(side, round_up(IMAGE_SIZE, multiple)) for side in recipe.patches.size]
    short_run = {
        "patches": {"size": size, "batch": 2},
        "minutes": None,
        "steps": 2,
        "validations": 1,
    }
    with tempfile.TemporaryDirectory() as directory, torch.random.fork_rng(devices=[]):
        train_case, val_case = (
            write_phantom(
                Path(directory, f"BraTS2021_9000{seed}"), seed=seed, shape=(IMAGE_SIZE,) * 3
            )
            for seed in range(2)
        )
        run = Path(directory, "run")
        options = short_run | changes
        train(
            name, train_case, run, val=val_case, changes=options, check_content=False, device="cpu"
        )
        result = load(run / "best", device="cpu").predict(val_case, check_content=False)
    assert result.labels.shape == (IMAGE_SIZE,) * 3, "the mask must be on the input grid"
