"""The command that installs a missing extra."""

import importlib.metadata
import importlib.util
import shlex
import shutil
import sys
from contextlib import suppress

_DISTRIBUTION = "megatron-bridge-hooks"


def install_command(extra: str) -> str:
    """For this very Python, from any folder. What is no extra of ours is taken as a requirement.

    It names what the extra requires, because this project is on no index to be asked for.
    """
    if importlib.util.find_spec("pip") is None and shutil.which("uv"):
        installer = ["uv", "pip", "install", "--python", sys.executable]
    else:
        installer = [sys.executable, "-m", "pip", "install"]
    return shlex.join([*installer, *(_requirements(extra) or [extra])])


def _requirements(extra: str) -> list[str]:
    with suppress(importlib.metadata.PackageNotFoundError):  # a checkout that is not installed
        lines = (line.partition(";") for line in importlib.metadata.requires(_DISTRIBUTION) or ())
        return [
            requirement.strip()
            for requirement, _, marker in lines
            if marker.strip().replace("'", '"') == f'extra == "{extra}"'
        ]
    return []
