"""Path tokens, and the cache that maps them back."""

import shutil
from pathlib import Path

import pytest

from zoo_core.cases.locations import hide_path, is_hidden_path, redact_paths, reveal_path


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_token_resolves_only_while_cache_has_it(tmp_path, cache_directory):
    path = tmp_path / "王伟"
    assert not is_hidden_path(path)
    token = hide_path(path)
    assert reveal_path(token) == path and is_hidden_path(path)
    shutil.rmtree(cache_directory)
    assert reveal_path(token) == Path(token) and hide_path(Path(token)) == token
    assert hide_path(path) == token and reveal_path(token) == path


def test_unwritable_cache_falls_back_to_memory(tmp_path, cache_directory):
    cache_directory.touch()
    assert reveal_path(hide_path(tmp_path / "export")) == tmp_path / "export"


def test_redact_paths_covers_parents_descendants_and_file_names(tmp_path):
    path = tmp_path / "Jan Kowalski/Kowalski t1.nii.gz"
    value = {
        "path": str(path),
        "warnings": [f"{path.name} is in {path.parent}.", f"{tmp_path}/Anna Nowak/IM1 is locked"],
        "count": 3,
    }
    assert redact_paths(value, []) == value
    assert redact_paths(value, [path]) == {
        "path": hide_path(path),
        "warnings": [
            f"{hide_path(path)} is in {hide_path(path.parent)}.",
            f"{hide_path(tmp_path / 'Anna Nowak/IM1')} is locked",
        ],
        "count": 3,
    }
