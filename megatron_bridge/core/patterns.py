"""Globs over the names of parameters and modules."""

from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase

from megatron_bridge.errors import InputError, closest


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
