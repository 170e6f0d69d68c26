"""The version that the command and the package report."""

from importlib.metadata import version

from typer.testing import CliRunner

import zoo
from zoo.cli import app


def test_command_and_package_report_the_installed_version():
    result = CliRunner().invoke(app, ["--version"])
    assert zoo.__version__ == version("glioma-zoo")
    assert (result.exit_code, result.output) == (0, f"glioma-zoo {zoo.__version__}\n")
