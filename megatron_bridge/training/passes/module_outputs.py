"""Sends `ModuleOutput` to the hooks whose `modules` match."""

import functools
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from megatron_bridge.core import events
from megatron_bridge.core.batch import Batch
from megatron_bridge.core.bus import Bus
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.names import unmatched
from megatron_bridge.engine.engine import Engine
from megatron_bridge.engine.model.layers.module_hooks import add_output_hook
from megatron_bridge.engine.model.model import Model
from megatron_bridge.engine.model.output_layouts import OutputLayout
from megatron_bridge.errors import RecipeError
from megatron_bridge.planning.plan import Plan
from megatron_bridge.training.passes.module_losses import ModuleCall, ModuleLosses, WatchedPass


def watched_modules(hooks: Mapping[str, Hook], bus: Bus, model: Model) -> dict[str, set[str]]:
    """The hooks that get each module's output. Call it before `every` has paused any hook."""
    watchers: dict[str, set[str]] = {}
    for key, _ in bus.subscribers(events.ModuleOutput):
        hook = hooks[key]
        for name in _watchable(model):
            if any(fnmatchcase(name, each) for each in hook.modules) and hook.wants_output_of(name):
                watchers.setdefault(name, set()).add(key)
    return watchers


def _watchable(model: Model) -> list[str]:
    """How often a module inside a part runs, and on which tokens, depends on the layout."""
    return [name for name in model.module_names if not model.is_inside_a_part(name)]


class ModuleWatcher:
    def __init__(self, plan: Plan, engine: Engine, losses: ModuleLosses, bus: Bus) -> None:
        self._recipe, self._hooks, self._bus = plan.recipe, plan.hooks, bus
        self._model, self._world, self._losses = engine.model, engine.world, losses
        self._reporters = self._find_watched_modules()
        self._attached: list[RemovableHandle] = []
        self._forward: tuple[WatchedPass, dict[str, int]] | None = None
        self.in_backward: WatchedPass | None = None

    def start(self, batch: Batch, place: int, where: dict[str, int]) -> WatchedPass | None:
        """A forward hook slows its module down, so it is removed in steps where nobody listens."""
        if not self._reporters:
            return None
        are_wanted = bool(self._bus.subscribers(events.ModuleOutput))
        if are_wanted or self._recipe.compile:  # a change would compile the layers again
            self._attached = self._attached or [
                add_output_hook(module, report) for module, report in self._reporters
            ]
        else:
            while self._attached:
                self._attached.pop().remove()
        if not are_wanted:
            return None
        self._forward = WatchedPass(batch, where["step"], place), where
        return self._forward[0]

    def stop(self) -> None:
        self._forward = None

    def _find_watched_modules(self) -> list[tuple[torch.nn.Module, Callable[..., Any]]]:
        model, length = self._model, self._recipe.model.seq_length
        for hook, _ in self._bus.subscribers(events.ModuleOutput):
            patterns = self._hooks[hook].modules
            for problem in unmatched(patterns, model.module_names, "module"):
                raise RecipeError(f"hooks.{hook}.modules: {problem}")
            if model.part_names and any(unmatched(patterns, _watchable(model), "module")):
                raise RecipeError(
                    f"hooks.{hook}.modules: a pattern matches only modules inside a class of "
                    "model.layers. Watch that part as a whole instead."
                )
        watchers = watched_modules(self._hooks, self._bus, model)
        reporters: list[tuple[torch.nn.Module, Callable[..., Any]]] = []
        for name, module in model.modules():
            if name in watchers:
                layout = OutputLayout.of(name, module, model, length)
                report = functools.partial(self._report, name, layout, watchers[name])
                reporters.append((module, report))
        return reporters

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _report(
        self, name: str, layout: OutputLayout, hooks: set[str], _: Any, inputs: Any, result: Any
    ) -> Any:
        if self._forward is None:  # a recomputation or an evaluation
            return self.in_backward and self.in_backward.recomputed(name, layout, result)
        if (part := layout.tensor_in(result)) is None:
            return None
        within, where = self._forward
        within.calls[name] += 1
        output = layout.with_all_tokens(part.detach())
        call = ModuleCall(name, layout, within, part, output, torch.is_grad_enabled())
        self._losses.prepare(call)
        self._forward = None  # a hook may itself call a watched module
        # With gradients, as without recomputation: a hook may prepare a loss from a parameter.
        with self._world.private_randomness(), torch.enable_grad():
            self._bus.emit_to(
                hooks,
                events.ModuleOutput,
                name=name,
                output=output,
                sample_axis=layout.sample_axis,
                batch=within.batch,
                _add_loss=functools.partial(self._losses.add, call),
                **where,
            )
        self._forward, call.part = (within, where), None
        return None
