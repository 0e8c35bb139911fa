"""Builds the objects that the entries under a recipe's `hooks` or `loss.terms` describe."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from megatron_bridge.config.options import Options
from megatron_bridge.config.references import import_reference
from megatron_bridge.config.secrets import masked
from megatron_bridge.errors import InputError, RecipeError, suggest

T = TypeVar("T", bound=Options)


@dataclass(frozen=True, kw_only=True)
class EntryReader(Generic[T]):
    """An entry's `type` is a class's name or `file.py:Name`. It defaults to the entry's key."""

    key: str
    base: type[T]
    by_name: Mapping[str, type[T]]
    advice: str
    """Added to the error for an unknown name."""

    def build(self, entries: Mapping[str, Any]) -> tuple[dict[str, T], list[str]]:
        """The objects that could be built, and the problems of the other entries."""
        entries = {name: entry for name, entry in entries.items() if entry is not False}
        # Import all classes first: a later hook's file may define an earlier hook's event.
        kinds = {}
        for name, entry in entries.items():
            with suppress(InputError):
                kinds[name] = self._class_of(name, entry)
        built, problems = {}, []
        for name, entry in entries.items():
            try:
                built[name] = _make(kinds.get(name) or self._class_of(name, entry), entry)
            except RecipeError as error:
                problems += [f"{self.key}.{name}.{problem}" for problem in error.problems]
            except InputError as error:
                problems.append(f"{self.key}.{name}: {error}")
        return built, list(map(masked, problems))

    def find(self, reference: str) -> type[T]:
        """The class of a name, of `file.py:Name` or of `package.module:Name`."""
        if ":" not in reference:
            return self._named(reference)
        kind = import_reference(reference)
        base = self.base.__name__
        if not (isinstance(kind, type) and issubclass(kind, self.base)):
            raise InputError(f"{reference} is not a {base.lower()}. Make it a subclass of {base}.")
        return kind

    def _class_of(self, name: str, entry: Mapping[Any, Any]) -> type[T]:
        if (reference := entry.get("type")) is None:
            return self._named(name)  # a key is never imported
        if not isinstance(reference, str):
            raise InputError(
                f"`type` must be a name, file.py:Name or package.module:Name, not {reference!r}."
            )
        return self.find(reference)

    def _named(self, name: str) -> type[T]:
        if name not in self.by_name:
            raise InputError(
                f"no {self.base.__name__.lower()} is called {name}. "
                f"{suggest(name, self.by_name)} {self.advice}"
            )
        return self.by_name[name]


def check_initialised(made: Options) -> None:
    if not hasattr(made, "model_fields_set"):
        raise InputError(
            f"{type(made).__name__}.__init__ must call super().__init__(**options). "
            "Better, remove it and declare the options as typed fields."
        )


def _make(kind: type[T], entry: Mapping[Any, Any]) -> T:
    try:
        made = kind(**{str(key): value for key, value in entry.items() if key != "type"})
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"cannot make a {kind.__name__}: {type(error).__name__}: {error}"
        ) from None
    check_initialised(made)
    return made
