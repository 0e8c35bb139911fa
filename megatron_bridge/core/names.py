"""Builds the names of hooks, handlers and metrics, and matches globs against parameter names."""

import re
from collections.abc import Collection, Container, Iterable, Iterator
from fnmatch import fnmatchcase

from megatron_bridge.config.sections.base import Split
from megatron_bridge.core.parameter_state import LIVE
from megatron_bridge.errors import InputError, closest

_PREFIXES = {"train": "train_eval/", "valid": "val/", "test": "test/"}


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def free_name(stem: str, taken: Container[str]) -> str:
    """`stem`, or if that is taken, the first free one of `stem_2`, `stem_3` and so on."""
    name, number = stem, 1
    while name in taken:
        number += 1
        name = f"{stem}_{number}"
    return name


def metric_prefix(split: Split, weights: str = LIVE) -> str:
    """The prefix of an evaluation's metrics, such as `val/` or `val/ema/`."""
    return _PREFIXES[split] if weights == LIVE else f"{_PREFIXES[split]}{weights}/"


def matching(pattern: str, names: Collection[str], kind: str) -> list[str]:
    """The names that match the glob `pattern`, where `*` also spans dots. No match is an error."""
    if matches := [name for name in names if fnmatchcase(name, pattern)]:
        return matches
    if any(fnmatchcase(name, f"*{pattern}*") for name in names):
        hint = f"A pattern covers the whole name: try '*{pattern.strip('*')}*'."
    else:
        example = closest(pattern, names) or list(names)[len(names) // 2]
        hint = f"Names look like {example}."
    raise InputError(f"no {kind} matches {pattern!r}. {hint}")


def matching_trained(pattern: str, names: Collection[str], trained: Iterable[str]) -> list[str]:
    """The trained parameters that match. A pattern that matches only frozen ones is an error."""
    matches = set(matching(pattern, names, "parameter"))
    if found := [name for name in trained if name in matches]:
        return found
    raise InputError(f"every parameter that matches {pattern!r} is frozen. Choose another pattern.")


def unmatched(patterns: Iterable[str], names: Collection[str], kind: str) -> Iterator[str]:
    """The error message of each pattern that matches nothing, to report them together."""
    for pattern in patterns:
        try:
            matching(pattern, names, kind)
        except InputError as error:
            yield str(error)
