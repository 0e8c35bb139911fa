"""Formats a hook's description, options and events for `megatron-hooks hooks`."""

import inspect
import shutil
import textwrap
from collections.abc import Iterable, Iterator

from megatron_bridge.config.descriptions import Option, describe_options, summary
from megatron_bridge.core.hook import Hook, events_of
from megatron_bridge.planning.hook_catalog import ON_BY_DEFAULT, HookCatalog

_MIN_WIDTH, _MAX_WIDTH = 40, 100


def hook_summary(name: str, kind: type[Hook], catalog: HookCatalog) -> str:
    own, _ = _options(kind)
    lines = [
        _heading(name, catalog),
        _wrapped(summary(kind), 4),
        _wrapped(f"options: {_listed(option.name for option in own)}", 4, 13),
        _wrapped(f"events:  {_listed(event.__name__ for event in events_of(kind))}", 4, 13),
    ]
    return "\n".join(line for line in lines if line)


def hook_details(name: str, kind: type[Hook], catalog: HookCatalog) -> str:
    own, common = _options(kind)
    paragraphs = inspect.cleandoc(kind.__doc__ or "").split("\n\n")
    parts = [_heading(name, catalog), *(_wrapped(" ".join(p.split()), 4) for p in paragraphs)]
    sections = {
        "Options": [line for option in own for line in _described(option)],
        "Options of every hook": [line for option in common for line in _described(option)],
        "Events": [_wrapped(_listed(event.__name__ for event in events_of(kind)), 4)],
        "Class": [f"    {catalog.reference(name)}"] if name in catalog else [],
        "Methods to override": list(_methods(kind)),
    }
    for title, lines in sections.items():
        if lines:
            parts.append("\n".join(line for line in [title, *lines] if line))
    return "\n\n".join(part for part in parts if part)


def _heading(name: str, catalog: HookCatalog) -> str:
    if name not in catalog:
        return name
    state = f"on by default {ON_BY_DEFAULT[name]}" if name in ON_BY_DEFAULT else "on when named"
    return _wrapped(f"{name}  ({catalog.origin(name)}; {state.strip()})", 0, 4)


def _options(kind: type[Hook]) -> tuple[list[Option], list[Option]]:
    """The hook's own options, and the options of the base class that apply to it."""
    unusable = {"every": kind.needs_every_step, "modules": not hasattr(kind, "on_module_output")}
    options = [each for each in describe_options(kind) if not unusable.get(each.name)]
    own = [each for each in options if each.owner is not Hook]
    return own, [each for each in options if each.owner is Hook]


def _described(option: Option) -> Iterator[str]:
    default = "(required)" if option.default is None else option.default
    yield _wrapped(f"{option.name}: {default}  # {option.type}", 4, 8)
    yield _wrapped(option.description, 8)


def _methods(kind: type[Hook]) -> Iterator[str]:
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        if not (name.startswith(("_", "on_")) or hasattr(Hook, name)):
            arguments = list(inspect.signature(method).parameters)
            shown = ", ".join(each for each in arguments if each != "self")
            yield _wrapped(f"{name}({shown})", 4, 8)
            yield _wrapped(" ".join((inspect.getdoc(method) or "").split()), 8)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(names) or "none"


def _wrapped(text: str, indent: int, later_indent: int | None = None) -> str:
    return textwrap.fill(
        text,
        min(max(shutil.get_terminal_size().columns, _MIN_WIDTH), _MAX_WIDTH),
        initial_indent=" " * indent,
        subsequent_indent=" " * (later_indent or indent),
        break_long_words=False,
        break_on_hyphens=False,
    )
