import importlib.metadata
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from megatron_bridge.errors import install_command

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize("extra", ["datasets", "mlflow", "transformer-engine", "wandb", "zarr"])
def test_the_command_names_what_the_extra_requires(extra):
    wanted = PROJECT["optional-dependencies"][extra]
    assert shlex.split(install_command(extra)) == [sys.executable, "-m", "pip", "install", *wanted]


def test_a_shell_runs_it_from_any_folder(tmp_path):
    command = install_command("zarr") + " --dry-run --no-index --no-deps"
    done = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert "Requirement already satisfied: zarr>=3" in done.stdout, done.stderr
    assert not list(tmp_path.iterdir())  # unquoted, `>=3` would be a file


def test_anything_else_is_taken_as_a_requirement(monkeypatch):
    assert install_command("comet-ml>=3").endswith("pip install 'comet-ml>=3'")
    monkeypatch.setattr(sys, "path", [])
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version(PROJECT["name"])
    assert install_command("zarr").endswith(" zarr")


def test_an_environment_without_pip_gets_uvs_command(tmp_path, monkeypatch):
    (tmp_path / "uv").touch(mode=0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "pip", None)
    assert shlex.split(install_command("zarr")) == (
        ["uv", "pip", "install", "--python", sys.executable, "zarr>=3"]
    )
