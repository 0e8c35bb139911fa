"""Tells the trainer's code, the user's and a library's apart."""

import functools
import sysconfig
from importlib.util import find_spec
from pathlib import Path

_TRAINERS_PACKAGES = ("megatron_bridge", "megatron", "torch", "pydantic")
_INSTALLED = {"site-packages", "dist-packages"}


def is_built_in(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "megatron_bridge"


def is_trainers_file(file: str) -> bool:
    """Ours, Python's, or of what we run on, wherever that is installed."""
    path = Path(file)
    if path.is_relative_to(sysconfig.get_path("stdlib")) and not _is_installed(path):
        return True
    is_generated = file.startswith(("<frozen ", "<string>"))
    return is_generated or any(map(path.is_relative_to, _trainers_folders()))


def is_users_file(file: str) -> bool:
    # A Cython frame names its source as it was at build time, not where it is installed.
    is_python = file.endswith((".py", ">"))
    return is_python and not _is_installed(Path(file)) and not is_trainers_file(file)


def _is_installed(path: Path) -> bool:
    return not _INSTALLED.isdisjoint(path.parts)


@functools.cache
def _trainers_folders() -> list[str]:
    specs = filter(None, map(find_spec, _TRAINERS_PACKAGES))
    return [folder for spec in specs for folder in spec.submodule_search_locations or ()]
