"""Tells our code, the user's and a library's apart."""

import sysconfig
from pathlib import Path

_OURS = Path(__file__).parent.parent
_PYTHONS = Path(sysconfig.get_path("stdlib"))
_INSTALLED = {"site-packages", "dist-packages"}


def is_built_in(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "megatron_bridge"


def is_our_file(file: str) -> bool:
    return Path(file).is_relative_to(_OURS)


def is_users_file(file: str) -> bool:
    """Neither ours, nor Python's, nor an installed package's."""
    path = Path(file)
    is_pythons = path.is_relative_to(_PYTHONS) or file.startswith(("<frozen ", "<string>"))
    return not (is_our_file(file) or is_pythons or _INSTALLED.intersection(path.parts))
