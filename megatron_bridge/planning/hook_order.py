"""The order in which hooks run."""

from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter

from megatron_bridge.core.hook import Hook
from megatron_bridge.errors import RecipeError


def in_running_order(hooks: Mapping[str, Hook]) -> dict[str, Hook]:
    """Keep the given order, except that a hook waits for those that it must follow."""
    waits_for = {name: set(hook.after) & set(hooks) for name, hook in hooks.items()}
    for name, hook in hooks.items():
        for later in set(hook.before) & set(hooks):
            waits_for[later].add(name)
    sorter = TopologicalSorter(waits_for)
    try:
        sorter.prepare()
    except CycleError as error:
        circle = " -> ".join(error.args[1])
        raise RecipeError(
            f"hooks: `after` and `before` form a circle ({circle}). Remove one of them."
        ) from None
    ordered: dict[str, Hook] = {}
    ready: set[str] = set()
    while sorter.is_active():
        ready.update(sorter.get_ready())
        name = next(name for name in hooks if name in ready)
        ready.remove(name)
        sorter.done(name)
        ordered[name] = hooks[name]
    return ordered
