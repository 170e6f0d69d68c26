"""Fixtures for every test: a synthetic case, and real scans where the environment names them."""

import os
from pathlib import Path

import pytest
from hypothesis import settings

from zoo_core.registry import Registry
from zoo_core.testing.phantom import SMALL_SHAPE, write_phantom

pytest_plugins = ["cohort_fixtures", "scan_fixtures"]  # in tests/support

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolate_user_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("user-cache")))
        yield


@pytest.fixture
def phantom(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The directory of one small BraTS 2021-style case. Each test gets its own copy."""
    return write_phantom(tmp_path_factory.mktemp("phantom") / "BraTS2021_90000", shape=SMALL_SHAPE)


@pytest.fixture(scope="session")
def dataset_directory() -> Path:
    """Real labelled cases, under train/ and val/."""
    return get_directory_or_skip("ZOO_DATA")


@pytest.fixture(scope="session")
def originals_directory() -> Path:
    """Real cases as their datasets release them: brats2021/, brats2023/ and nnunet_raw/."""
    return get_directory_or_skip("ZOO_ORIGINALS")


def get_directory_or_skip(variable: str) -> Path:
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set")
    return Path(os.environ[variable])


@pytest.fixture
def no_preparers(monkeypatch: pytest.MonkeyPatch) -> None:
    """As if no plugin could register scans or extract a brain."""
    monkeypatch.setattr("zoo_core.scans.preparers.installed", lambda: Registry([]))
