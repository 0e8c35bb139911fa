"""Finds and loads what other installed packages add: hooks and model families."""

import importlib.metadata
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.metadata import EntryPoint
from typing import Any

from megatron_bridge.errors import InputError

_ADVICE = "Mend or reinstall that package."


def installed(group: str) -> dict[str, list[EntryPoint]]:
    """By name. Avoids `entry_points()`, which fails if any package has malformed metadata."""
    by_package: dict[str, Iterable[EntryPoint]] = {}
    for package in importlib.metadata.distributions():
        with suppress(OSError, TypeError, ValueError):
            if entries := package.entry_points.select(group=group):
                # Of two copies of a package, the first on the path is the one that is imported.
                by_package.setdefault(re.sub(r"[-_.]+", "-", package.name).lower(), entries)
    found: dict[str, list[EntryPoint]] = {}
    for _, own in sorted(by_package.items()):
        for entry in own:
            found.setdefault(entry.name, []).append(entry)
    return found


def load(entry: EntryPoint, fits: Callable[[Any], bool], expected: str, form: str) -> Any:
    """`expected` says what `fits` accepts, and `form` how the entry's value is written."""
    subject = f"{package_of(entry)} adds {entry.name} as {entry.value}, which"
    if not re.fullmatch(r"[\w.]+\s*:\s*[\w.]+", entry.value):
        raise InputError(f"{subject} is not of the form {form}. {_ADVICE}")
    try:
        if fits(loaded := entry.load()):
            return loaded
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise InputError(f"{subject} cannot be imported ({cause}). {_ADVICE}") from None
    raise InputError(f"{subject} is not {expected}. {_ADVICE}")


def package_of(entry: EntryPoint) -> str:
    assert entry.dist is not None
    return f"{entry.dist.name} {entry.dist.version}"
