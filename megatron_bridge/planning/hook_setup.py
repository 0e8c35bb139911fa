"""Builds, names and orders a run's hooks, from the recipe and from the caller."""

from collections.abc import Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.references import absolute_reference
from megatron_bridge.config.secrets import masked
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.names import free_name, snake_case
from megatron_bridge.errors import InputError, RecipeError, closest, suggest
from megatron_bridge.hooks import Signals
from megatron_bridge.hooks.multiple_choice.tasks import MultipleChoiceTask
from megatron_bridge.planning.entries import EntryReader, check_initialised
from megatron_bridge.planning.hook_catalog import SIGNALS, HookCatalog, default_hooks

GivenHooks = Iterable[Hook] | Mapping[str, Hook]


def build_hooks(recipe: Recipe, given: GivenHooks) -> dict[str, Hook]:
    """The defaults that the recipe does not name, then the recipe's hooks, then the caller's."""
    catalog = HookCatalog()
    defaults = [n for n in default_hooks(recipe.data) if n not in (*recipe.hooks, SIGNALS)]
    entries: dict[str, Any] = {name: {} for name in defaults}
    entries |= recipe.hooks
    hooks, problems = hooks_from_entries(entries, catalog)
    hooks |= _name_given(collect_hooks(given), hooks, catalog)
    if recipe.hooks.get(SIGNALS) is not False:
        hooks = _with_signals(hooks, place=len(defaults))
    for name, hook in hooks.items():
        problems += [f"hooks.{name}: {problem}" for problem in _recipe_problems(hook, recipe)]
        problems += [
            f"hooks.{name}: `after` or `before` names {other}, which is no hook of this run. "
            + suggest(other, hooks)
            for other in (*hook.after, *hook.before)
            if not (other in hooks or other in entries or other in catalog)
        ]
    try:
        hooks = in_running_order(hooks)
    except RecipeError as error:
        problems += error.problems
    if problems:
        raise RecipeError(*problems)
    return hooks


def _with_signals(hooks: dict[str, Hook], place: int) -> dict[str, Hook]:
    """Named last, since a user's hook may have had its name before it was built in."""
    if any(isinstance(hook, Signals) for hook in hooks.values()):
        return hooks
    named = list(hooks.items())
    named.insert(place, (free_name(SIGNALS, hooks), Signals()))
    return dict(named)


def hook_reader(catalog: HookCatalog) -> EntryReader[Hook]:
    return EntryReader(
        key="hooks",
        base=Hook,
        by_name=catalog,
        advice='A hook of your own needs a `type`, such as "my_hooks.py:MyHook", '
        "and one that a package adds needs that package installed.",
    )


def hooks_from_entries(
    entries: Mapping[str, Any], catalog: HookCatalog
) -> tuple[dict[str, Hook], list[str]]:
    """The hooks that could be built, and what is wrong with the others."""
    hooks, problems = hook_reader(catalog).build(entries)
    return hooks, [*problems, *_misspelt_switches(entries, catalog)]


def collect_hooks(given: GivenHooks) -> list[Hook] | dict[str, Hook]:
    """The caller's hooks, checked, in a list or dict, which can be iterated twice."""
    if isinstance(given, Hook) or not isinstance(given, Iterable):
        raise InputError("give hooks in a list, as in hooks=[MyHook()], or by name in a dict.")
    hooks = dict(given) if isinstance(given, Mapping) else list(given)
    for hook in hooks.values() if isinstance(hooks, dict) else hooks:
        if not isinstance(hook, Hook):
            raise InputError(f"hooks must be instances of Hook, such as MyHook(), not {hook!r}.")
        check_initialised(hook)
    return hooks


def with_absolute_paths(recipe: Recipe, hooks: Mapping[str, Hook]) -> Recipe:
    """The recipe with its hooks' paths made absolute, so that it means the same in any folder."""
    entries = dict(recipe.hooks)
    for name, entry in recipe.hooks.items():
        if entry:
            entries[name] = {
                key: absolute_reference(written)
                if key == "type" and written is not None
                else _with_paths(written, getattr(hooks.get(name), key, None))
                for key, written in entry.items()
            }
    return recipe.model_copy(update={"hooks": entries})


def _with_paths(written: Any, value: Any) -> Any:
    if isinstance(value, Path):
        return str(value)
    match written, value:
        case str() | dict(), tuple([MultipleChoiceTask() as task]):  # one task needs no list
            value = task
    if isinstance(value, MultipleChoiceTask):
        return written | {"path": value.path} if isinstance(written, dict) else value.path
    if isinstance(written, str) and callable(value):
        return absolute_reference(written)
    if isinstance(written, list) and isinstance(value, list | tuple) and len(written) == len(value):
        return list(map(_with_paths, written, value))
    if isinstance(written, dict):
        parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        return {key: _with_paths(item, parts.get(key)) for key, item in written.items()}
    return written


def _misspelt_switches(entries: Mapping[str, Any], catalog: HookCatalog) -> Iterator[str]:
    """Only near misses: another name may be a hook of a base recipe, or of a removed package."""
    for name, entry in entries.items():
        if entry is False and name not in catalog and (meant := closest(name, catalog, cutoff=0.8)):
            yield f"hooks.{name}: there is no such hook to switch off. Did you mean {meant}?"


def _recipe_problems(hook: Hook, recipe: Recipe) -> list[str]:
    found = hook.recipe_problems(recipe) or ()
    return [masked(str(each)) for each in ([found] if isinstance(found, str) else found)]


def _name_given(
    given: list[Hook] | dict[str, Hook], taken: Mapping[str, Hook], catalog: HookCatalog
) -> dict[str, Hook]:
    """An instance of a catalogued hook takes that name. Others are named after their class."""
    if isinstance(given, dict):
        return given
    named: dict[str, Hook] = {}
    for hook in given:
        name = catalog.name_of(type(hook))
        if name is None or name in named:
            name = free_name(snake_case(type(hook).__name__), {*named, *taken})
        named[name] = hook
    return named


def in_running_order(hooks: Mapping[str, Hook]) -> dict[str, Hook]:
    """Keep the given order, except that a hook waits for those that it must follow."""
    waits_for = {name: set(hook.after) & set(hooks) for name, hook in hooks.items()}
    for name, hook in hooks.items():
        for later in set(hook.before) & set(hooks):
            waits_for[later].add(name)
    try:
        TopologicalSorter(waits_for).prepare()
    except CycleError as error:
        circle = " -> ".join(error.args[1])
        raise RecipeError(
            f"hooks: `after` and `before` form a circle ({circle}). Remove one of them."
        ) from None
    ordered: dict[str, Hook] = {}
    while len(ordered) < len(hooks):
        name = next(n for n in hooks if n not in ordered and waits_for[n] <= ordered.keys())
        ordered[name] = hooks[name]
    return ordered
