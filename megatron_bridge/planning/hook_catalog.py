"""The hooks that a recipe may name without a `type`: built-ins, and packages' entry points."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from importlib.metadata import EntryPoint

from megatron_bridge import entry_points
from megatron_bridge.config.references import reference_of
from megatron_bridge.config.sections.data import DataConfig
from megatron_bridge.core.hook import Hook
from megatron_bridge.entry_points import package_of
from megatron_bridge.errors import InputError
from megatron_bridge.hooks import BUILT_IN

GROUP = "megatron_bridge.hooks"
SIGNALS = "signals"

ON_BY_DEFAULT: Mapping[str, str] = {
    "watchdog": "",
    "console": "",
    "metrics_file": "",
    "history": "",
    "evaluation": "given validation or test data",
    "source_metrics": "given several sources",
    "checkpoint": "",
    "preemption": "",
    "exit_conditions": "",
    SIGNALS: "",
}
"""In running order. The text says when a hook is on, unless it always is."""

_YIELDING = ("sequence_length_warmup", SIGNALS)
"""A package may have taken these names before they were built in, and then keeps them."""


def default_hooks(data: DataConfig) -> list[str]:
    is_met = {
        "evaluation": data.has("valid") or data.has("test"),
        "source_metrics": any(len(sources) > 1 for sources in data.sources.values()),
    }
    return [name for name in ON_BY_DEFAULT if is_met.get(name, True)]


class HookCatalog(Mapping[str, type[Hook]]):
    """A package is imported only when its hook is looked up. A failure is an `InputError`."""

    def __contains__(self, name: object) -> bool:
        return name in BUILT_IN or name in self._installed

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*BUILT_IN, *sorted(self._installed)]))

    def __len__(self) -> int:
        return len({*BUILT_IN, *self._installed})

    def __getitem__(self, name: str) -> type[Hook]:
        if self.is_built_in(name):
            return BUILT_IN[name]
        entries = self._installed[name]
        if len(entries) > 1:
            raise InputError(
                f"{' and '.join(map(package_of, entries))} each add a hook called {name}. Choose "
                f"one by its `type`: {' or '.join(each.value for each in entries)}."
            )
        return _load(entries[0])

    def is_built_in(self, name: str) -> bool:
        return name in BUILT_IN and not (name in _YIELDING and name in self._installed)

    def origin(self, name: str) -> str:
        if self.is_built_in(name):
            return "built in"
        return f"from {package_of(self._installed[name][0])}"

    def reference(self, name: str) -> str:
        """Its class, as `package.module:Class`."""
        if self.is_built_in(name):
            return reference_of(self[name])
        return self._installed[name][0].value

    def load_all(self) -> tuple[dict[str, type[Hook]], list[str]]:
        """The classes that can be used, and what is wrong with the other entries."""
        kinds, problems = {}, list(self.clashes(BUILT_IN))
        for name in self:
            try:
                kinds[name] = self[name]
            except InputError as error:
                problems.append(str(error))
        return kinds, problems

    def name_of(self, kind: type[Hook]) -> str | None:
        """The name of the class, or of its nearest named base. Imports no other package."""
        for base in kind.__mro__:
            for name in self._candidates(base):
                with suppress(InputError):
                    if self[name] is base:
                        return name
        return None

    def clashes(self, names: Iterable[str]) -> Iterator[str]:
        """Warnings for those `names` that both a package and a built-in hook use."""
        for name in names:
            if not self.is_built_in(name):
                continue
            for entry in self._installed.get(name, ()):
                yield (
                    f"{package_of(entry)} adds a hook called {name}, but that name stays the "
                    f"built-in's. To use the package's, set hooks.{name}.type={entry.value}"
                )

    def _candidates(self, kind: type) -> Iterator[str]:
        yield from (name for name, each in BUILT_IN.items() if each is kind)
        package = kind.__module__.partition(".")[0]
        pattern = rf"{re.escape(package)}(\.[\w.]+)?\s*:\s*{re.escape(kind.__qualname__)}"
        for name, entries in self._installed.items():
            if re.fullmatch(pattern, entries[0].value):
                yield name

    @cached_property
    def _installed(self) -> dict[str, list[EntryPoint]]:
        return entry_points.installed(GROUP)


def _load(entry: EntryPoint) -> type[Hook]:
    expected = "a subclass of megatron_bridge.Hook"
    kind: type[Hook] = entry_points.load(entry, _is_hook, expected, "package.module:Class")
    return kind


def _is_hook(kind: object) -> bool:
    if isinstance(kind, type) and issubclass(kind, Hook):
        kind.model_rebuild()  # an option's type may be undefined
        return True
    return False
