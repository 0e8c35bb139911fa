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
from megatron_bridge.engine.distributed.context_parallel import whole_rows
from megatron_bridge.engine.engine import Engine
from megatron_bridge.engine.model.model import Model
from megatron_bridge.errors import RecipeError
from megatron_bridge.planning.plan import Plan


def watched_modules(hooks: Mapping[str, Hook], bus: Bus, model: Model) -> dict[str, set[str]]:
    """The hooks that get each module's output. Call it before `every` has paused any hook."""
    watchers: dict[str, set[str]] = {}
    for key, _ in bus.subscribers(events.ModuleOutput):
        hook = hooks[key]
        for name in model.module_names:
            if any(fnmatchcase(name, each) for each in hook.modules) and hook.wants_output_of(name):
                watchers.setdefault(name, set()).add(key)
    return watchers


class ModuleWatcher:
    def __init__(self, plan: Plan, engine: Engine, bus: Bus) -> None:
        self._recipe, self._hooks, self._bus = plan.recipe, plan.hooks, bus
        self._model, self._world = engine.model, engine.world
        self._reporters = self._find_watched_modules()
        self._attached: list[RemovableHandle] = []
        self._running: dict[str, Any] | None = None

    def start(self, batch: Batch, where: dict[str, int]) -> None:
        """A forward hook slows its module down, so it is removed in steps where nobody listens."""
        if not self._reporters:
            return
        are_wanted = bool(self._bus.subscribers(events.ModuleOutput))
        self._running = {"batch": batch, **where} if are_wanted else None
        if are_wanted or self._recipe.compile:  # compiled code would not notice a change
            self._attached = self._attached or [
                module.register_forward_hook(report) for module, report in self._reporters
            ]
        else:
            while self._attached:
                self._attached.pop().remove()

    def stop(self) -> None:
        self._running = None

    def _find_watched_modules(self) -> list[tuple[torch.nn.Module, Callable[..., None]]]:
        model = self._model
        for hook, _ in self._bus.subscribers(events.ModuleOutput):
            patterns = self._hooks[hook].modules
            for problem in unmatched(patterns, model.module_names, "module"):
                raise RecipeError(f"hooks.{hook}.modules: {problem}")
        watchers = watched_modules(self._hooks, self._bus, model)
        return [
            (module, functools.partial(self._report, name, watchers[name]))
            for name, module in model.modules()
            if name in watchers
        ]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _report(self, name: str, hooks: set[str], module: Any, inputs: Any, output: Any) -> None:
        if self._running is None:
            return  # a recomputation or an evaluation
        is_megatron = getattr(self._model.chunks[0], "is_megatron", True)
        if isinstance(output, tuple) and output:  # Megatron leaves it to the caller to add a bias
            has_bias = is_megatron and len(output) == 2 and isinstance(output[1], torch.Tensor)
            has_bias &= not name.endswith(".router")  # whose second result is the choices
            output = output[0] + output[1] if has_bias else output[0]
        if not isinstance(output, torch.Tensor):
            return
        is_table = name.startswith("embedding.") and "_embeddings" in name
        axis = 1 if is_megatron and not is_table else 0
        output = output.detach()
        if is_table and getattr(module, "reduce_scatter_embeddings", False):
            output = output.transpose(0, 1)
        recipe = self._recipe
        if (recipe.parallel.sequence_parallel or recipe.parallel.cp > 1) and output.dim() > 2:
            output = whole_rows(output, 1 - axis, recipe.model.seq_length, self._world.groups)
        with self._world.private_randomness():
            self._bus.emit_to(
                hooks,
                events.ModuleOutput,
                name=name,
                output=output,
                sample_axis=axis,
                **self._running,
            )
