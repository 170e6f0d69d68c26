"""Install finished runs as a plugin's shipped weights, with their name and model card.

    python scripts/ship.py diffbts-brats21 RUN/best
    python scripts/ship.py choquet-brats21 ENSEMBLE --val VAL --val TUMOUR_FREE
    python scripts/ship.py brain-extractor RUN/best

A run's checkpoint has its validation scores. `--val` measures them for one that has none, such as
the output of `zoo ensemble`. The card's text comes from cards.toml.
"""

import argparse
import re
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any

import zoo
from zoo.datasets.label_conventions import find_labelled_cases
from zoo.training.validation import validate_model
from zoo_clinical.preprocessing.brain_extraction import WEIGHTS_DIRECTORY
from zoo_core.checkpoints.checkpoint import Checkpoint
from zoo_core.checkpoints.config import About
from zoo_core.registry import installed

CARDS = tomllib.loads(Path(__file__).with_name("cards.toml").read_text(encoding="utf-8"))


def apply_card(checkpoint: Checkpoint, name: str, card: dict[str, Any]) -> Checkpoint:
    """Return `checkpoint` under `name`, with the text of `card`, an entry of cards.toml."""
    about = About(
        summary=" ".join([card["summary"], *(CARDS["data"][key] for key in card.get("data", ()))]),
        outlines=card.get("outlines", ""),
        license=card["license"],
        credit=tuple(CARDS["credit"][key] for key in card["credit"]),
        paper=CARDS["papers"].get(card.get("paper"), ""),
    )
    # A model that was fine-tuned from shipped weights replaces them, so their name is outdated.
    history = [
        run.changed(
            {"command": re.sub(r"--from \S+-brats21\S*", "--from EARLIER_RUN/best", run.command)}
        )
        for run in checkpoint.config.history
    ]
    config = checkpoint.config.changed({"name": name, "about": about, "history": history})
    names = config.ensemble.directory_names if config.ensemble else ()
    members = tuple(
        apply_card(member, member_name, card | {"summary": CARDS["members"][member_name]})
        for member, member_name in zip(checkpoint.members, names, strict=True)
    )
    return replace(checkpoint, config=config, members=members)


def add_scores(checkpoint_directory: Path, validation_paths: list[Path]) -> Checkpoint:
    """Return the checkpoint with its scores on every subset of sequences that it accepts."""
    model = zoo.load(checkpoint_directory, device="cpu")
    cases = [case for path in validation_paths for case in find_labelled_cases([path], None)]
    scores = validate_model(model, cases, model.checkpoint.config.accepts)
    return replace(model.checkpoint, config=model.checkpoint.config.changed({"scores": scores}))


def main() -> None:
    """Write the checkpoint into the plugin that registers its name."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=CARDS["models"])
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--val", action="append", default=[], type=Path)
    arguments = parser.parse_args()
    checkpoint = Checkpoint.read(arguments.checkpoint)
    if arguments.val:
        checkpoint = add_scores(arguments.checkpoint, arguments.val)
    destination = WEIGHTS_DIRECTORY
    if arguments.name != "brain-extractor":
        destination = Path(installed().get_entry("model", arguments.name).spec.source)
    for card_path in destination.rglob("README.md"):
        card_path.unlink()  # A shipped card is always generated, so no edited one is kept.
    apply_card(checkpoint, arguments.name, CARDS["models"][arguments.name]).write(destination)


if __name__ == "__main__":
    main()
