"""Fixtures: tiny checkpoints, a loopback Hub server, and unpatched Hub clients."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from zoo_core.checkpoints.checkpoint import Checkpoint
from zoo_core.checkpoints.config import Config, EnsembleConfig
from zoo_core.testing import untrained

TEST_DIRECTORY = Path(__file__).parent


@pytest.fixture(scope="session")
def network():
    return untrained("diffbts", config={"widths": (4, 8), "time_width": 8})


@pytest.fixture(scope="session")
def other_network():
    return untrained("choquet-channel", config={"width": 2})


@pytest.fixture(scope="session")
def make_ensemble():
    """Return a function that makes an ensemble checkpoint from members given as keywords."""

    def make_checkpoint(**members):
        config = EnsembleConfig(members=tuple(members), aggregator="mean", plugin="glioma-zoo")
        return Checkpoint(Config(name="team", ensemble=config), members=tuple(members.values()))

    return make_checkpoint


@pytest.fixture
def directory(network, tmp_path):
    network.write(tmp_path / "model")
    return tmp_path / "model"


class Client:
    """Runs `zoo` commands in a subprocess, because huggingface_hub reads its settings on import."""

    def __init__(self, home, **variables):
        self.cache = home / "hub"
        env = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
        env |= {"HF_HUB_ETAG_TIMEOUT": "60", "HF_HUB_DOWNLOAD_TIMEOUT": "60"}
        self.process = subprocess.Popen(
            [sys.executable, TEST_DIRECTORY / "hub_client.py"],
            env=env | {"HF_HOME": str(home), "HF_HUB_DISABLE_XET": "1"} | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __call__(self, *arguments):
        print(json.dumps(list(map(str, arguments))), file=self.process.stdin, flush=True)
        return SimpleNamespace(**json.loads(self.process.stdout.readline()))

    def run_successful(self, *arguments):
        """Run a command that must succeed, and return the last line of its output."""
        result = self(*arguments)
        assert result.error is None, result.error
        return result.out.splitlines()[-1]

    def run_failing(self, *arguments):
        """Run a command that must fail, and return its one-line error."""
        result = self(*arguments)
        assert result.error and result.error.startswith("Error: ") and "\n" not in result.error, (
            result
        )
        return result.error

    def list_cached_files(self):
        return sorted(p for p in self.cache.glob("models--*/**/*") if not p.is_dir())

    def clear_cache(self):
        for directory in (self.cache, self.cache.with_name("assets")):
            shutil.rmtree(directory, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate()


@pytest.fixture(scope="session")
def server():
    with runpy.run_path(str(TEST_DIRECTORY / "hub_server.py"))["HubServer"]() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.05,), daemon=True).start()
        yield hub
        hub.shutdown()


@pytest.fixture(scope="session")
def clients(server, tmp_path_factory):
    """An online and an offline client that share a cache."""
    home = tmp_path_factory.mktemp("hf")
    variables = {"HF_ENDPOINT": server.url, "HF_TOKEN": server.token, "no_proxy": "*"}
    with (
        Client(home, **variables) as online,
        Client(home, **variables, HF_HUB_OFFLINE="1") as offline,
    ):
        yield online, offline


@pytest.fixture
def hub(server, clients):
    server.reset()
    clients[0].clear_cache()
    return server


@pytest.fixture
def cli(hub, clients):
    return clients[0]


@pytest.fixture
def offline(hub, clients):
    return clients[1]
