"""From a recipe's `hooks` and the caller's own to one ordered set of named hooks."""

import itertools
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron_bridge.config.data import DataConfig
from megatron_bridge.config.errors import InputError, RecipeError, closest, suggest
from megatron_bridge.config.imports import absolute_reference, import_reference
from megatron_bridge.config.recipe import Recipe
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.names import snake_case
from megatron_bridge.core.ordering import in_running_order
from megatron_bridge.hooks import BUILT_IN

GivenHooks = Iterable[Hook] | Mapping[str, Hook]


def build_hooks(recipe: Recipe, given: GivenHooks) -> dict[str, Hook]:
    """The defaults that the recipe leaves unmentioned, then its own hooks, then the caller's."""
    defaults = default_hooks(recipe.data)
    entries: dict[str, Any] = {name: {} for name in defaults if name not in recipe.hooks}
    entries |= recipe.hooks
    hooks, problems = hooks_from_entries(entries)
    hooks |= _name_given(given, taken=hooks)
    for name, hook in hooks.items():
        problems += [f"hooks.{name}: {problem}" for problem in _objections(hook, recipe)]
        known = [*hooks, *entries, *BUILT_IN]
        problems += [
            f"hooks.{name}: `after` or `before` names {other}, which is no hook of this run. "
            + suggest(other, hooks)
            for other in (*hook.after, *hook.before)
            if other not in known
        ]
    try:
        hooks = in_running_order(hooks)
    except RecipeError as error:
        problems += error.problems
    if problems:
        raise RecipeError(*problems)
    return hooks


def hooks_from_entries(entries: Mapping[str, Any]) -> tuple[dict[str, Hook], list[str]]:
    """The hooks that could be built, and what is wrong with the others."""
    for entry in entries.values():  # a later hook's file may define an earlier one's event
        if entry and isinstance(entry.get("type"), str):
            with suppress(InputError):
                import_reference(entry["type"])
    hooks, problems = {}, []
    for name, entry in entries.items():
        try:
            if entry is not False:
                hooks[name] = _from_entry(name, entry)
            elif name not in BUILT_IN and (meant := closest(name, BUILT_IN, cutoff=0.8)):
                raise InputError(f"there is no such hook to switch off. Did you mean {meant}?")
        except RecipeError as error:
            problems += [f"hooks.{name}.{problem}" for problem in error.problems]
        except InputError as error:
            problems.append(f"hooks.{name}: {error}")
    return hooks, problems


def self_contained(recipe: Recipe, hooks: Mapping[str, Hook]) -> Recipe:
    """The recipe with its hooks' paths made absolute, so that it means the same in any folder."""
    entries = dict(recipe.hooks)
    for name, entry in recipe.hooks.items():
        if entry:
            entries[name] = {
                key: absolute_reference(written)
                if key == "type" and written is not None
                else _with_paths(written, getattr(hooks[name], key, None))
                for key, written in entry.items()
            }
    return recipe.model_copy(update={"hooks": entries})


def _with_paths(written: Any, value: Any) -> Any:
    if isinstance(value, Path):
        return str(value)
    if isinstance(written, str) and callable(value):
        return absolute_reference(written)
    if isinstance(written, list) and isinstance(value, list | tuple) and len(written) == len(value):
        return list(map(_with_paths, written, value))
    if isinstance(written, dict):
        parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        return {key: _with_paths(item, parts.get(key)) for key, item in written.items()}
    return written


def default_hooks(data: DataConfig) -> list[str]:
    can_evaluate = data.has("valid") or data.has("test")
    is_blended = any(len(sources) > 1 for sources in data.sources.values())
    return [
        "watchdog",
        "console",
        "metrics_file",
        "history",
        *["evaluation"] * can_evaluate,
        *["source_metrics"] * is_blended,
        "checkpoint",
        "preemption",
        "exit_conditions",
    ]


def _from_entry(name: str, entry: dict[Any, Any]) -> Hook:
    options = {str(key): value for key, value in entry.items()}
    reference = options.pop("type", None)
    if reference is None and name not in BUILT_IN:
        raise InputError(
            f"no built-in hook has this name. {suggest(name, BUILT_IN)} "
            'A hook of your own needs a `type`, such as "my_hooks.py:MyHook".'
        )
    if not isinstance(reference, str | None):
        raise InputError(f"`type` must be file.py:Name or package.module:Name, not {reference!r}.")
    kind = BUILT_IN[name] if reference is None else import_reference(reference)
    if not (isinstance(kind, type) and issubclass(kind, Hook)):
        raise InputError(f"{reference} is not a hook. Make it a subclass of megatron_bridge.Hook.")
    try:
        hook = kind(**options)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"cannot make a {kind.__name__}: {type(error).__name__}: {error}"
        ) from None
    return _initialised(hook)


def _initialised(hook: Hook) -> Hook:
    if not hasattr(hook, "every"):
        raise InputError(
            f"{type(hook).__name__}.__init__ must call super().__init__(**options). "
            "Better, remove it and declare the options as typed fields."
        )
    return hook


def _objections(hook: Hook, recipe: Recipe) -> list[str]:
    found = hook.recipe_problems(recipe) or ()
    return [found] if isinstance(found, str) else list(found)


def _name_given(given: GivenHooks, taken: Mapping[str, Hook]) -> dict[str, Hook]:
    """An instance of a built-in takes that built-in's place. Others are named after their class."""
    for hook in given.values() if isinstance(given, Mapping) else given:
        if not isinstance(hook, Hook):
            raise InputError(f"hooks must be instances of Hook, such as MyHook(), not {hook!r}.")
        _initialised(hook)
    if isinstance(given, Mapping):
        return dict(given)
    named: dict[str, Hook] = {}
    for hook in given:
        name = next((key for key, kind in BUILT_IN.items() if isinstance(hook, kind)), None)
        if name is None or name in named:
            stem = snake_case(type(hook).__name__)
            names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
            name = next(each for each in names if each not in named and each not in taken)
        named[name] = hook
    return named
