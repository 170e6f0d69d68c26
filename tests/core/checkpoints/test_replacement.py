"""`save` and `push` never lose an edited model card, and never leave it beside other weights."""

import pytest

from zoo_core.checkpoints.checkpoint import Checkpoint


@pytest.mark.parametrize(
    "edit_card",
    [
        lambda card: b"Our notes",
        lambda card: card + b"\nPlease cite us.\n",
        lambda card: card.replace(b"research", b"teaching"),
        lambda card: card.rpartition(b"<!--")[0],
    ],
    ids=["replaced", "appended", "reworded", "no-checksum"],
)
def test_save_moves_edited_card_only_if_model_changes(edit_card, network, other_network, directory):
    card = directory / "README.md"
    edited = edit_card(card.read_bytes())
    card.write_bytes(edited)
    network.write(directory)
    assert card.read_bytes() == edited
    other_network.write(directory)
    assert card.read_bytes() == other_network.files()["README.md"]

    card.write_text("More notes")
    network.write(directory)
    assert (directory / "README.earlier.md").read_bytes() == edited
    assert (directory / "README.earlier-2.md").read_text() == "More notes"
    assert Checkpoint.read(directory) == network


def test_save_replaces_generated_card_with_crlf(other_network, directory):
    card = directory / "README.md"
    card.write_bytes(card.read_bytes().replace(b"\n", b"\r\n"))
    other_network.write(directory)
    assert {path.name for path in directory.iterdir()} == other_network.files().keys()


def test_save_keeps_edited_card_of_removed_member(network, make_ensemble, tmp_path):
    make_ensemble(a=network, b=network).write(tmp_path)
    (tmp_path / "members/b/README.md").write_text("Our notes on b")
    network.write(tmp_path)
    assert not (tmp_path / "members/a").exists()
    assert (tmp_path / "members/b/README.md").read_text() == "Our notes on b"


def test_changed_member_moves_edited_ensemble_card(network, other_network, make_ensemble, tmp_path):
    make_ensemble(a=network).write(tmp_path)
    (tmp_path / "README.md").write_text("Our notes")
    make_ensemble(a=other_network).write(tmp_path)
    assert (tmp_path / "README.earlier.md").read_text() == "Our notes"


def test_push_moves_edited_card_only_if_model_changes(directory, network, hub, cli):
    edited = network.files()["README.md"] + b"\nPlease cite us.\n"
    hub.publish("lab/model", network.files() | {"README.md": edited})
    cli.run_successful("push", directory, "lab/model")
    assert hub.repos["lab/model"].files == network.files() | {"README.md": edited}
    cli.run_successful("push", directory, "lab/model", "--license", "mit")
    assert b"license: mit" in hub.repos["lab/model"].files["README.md"]
    assert hub.repos["lab/model"].files["README.earlier.md"] == edited
