"""How the names of hooks, handlers and metrics are made."""

import itertools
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
    """`stem`, or else the first of `stem_2`, `stem_3` and so on."""
    numbered = (f"{stem}_{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([stem], numbered) if name not in taken)


def metric_prefix(split: Split, weights: str = LIVE) -> str:
    """Of an evaluation's metrics: `val/`, or `val/ema/`."""
    return _PREFIXES[split] + f"{weights}/" * (weights != LIVE)


def matching(pattern: str, names: Collection[str], kind: str) -> list[str]:
    """The names that match `pattern`, in which `*` also spans dots. None at all is an error."""
    if matches := [name for name in names if fnmatchcase(name, pattern)]:
        return matches
    if any(fnmatchcase(name, f"*{pattern}*") for name in names):
        hint = f"A pattern covers the whole name: try '*{pattern.strip('*')}*'."
    else:
        example = closest(pattern, names) or list(names)[len(names) // 2]
        hint = f"Names look like {example}."
    raise InputError(f"no {kind} matches {pattern!r}. {hint}")


def unmatched(patterns: Iterable[str], names: Collection[str], kind: str) -> Iterator[str]:
    """What `matching` would raise for each of `patterns`, so as to report them together."""
    for pattern in patterns:
        try:
            matching(pattern, names, kind)
        except InputError as error:
            yield str(error)
