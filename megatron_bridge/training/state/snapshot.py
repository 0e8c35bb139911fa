"""Collects a checkpoint from the parts of a run, and hands each part its state back."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from megatron_bridge.checkpoint import hook_state
from megatron_bridge.checkpoint.manifest import Damaged, Manifest, Pending
from megatron_bridge.checkpoint.reading import StoredTensors
from megatron_bridge.core.bus import Bus
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.saved_state import SCALING, state_key
from megatron_bridge.data.loading.feed import Feed
from megatron_bridge.engine.distributed.spans import Span
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.engine import Engine
from megatron_bridge.errors import InputError, sendable
from megatron_bridge.planning.from_checkpoint.resume_checks import plain_options
from megatron_bridge.planning.plan import Plan
from megatron_bridge.storage.locations import Location
from megatron_bridge.training.state.progress import RunProgress


class HookStates:
    """Saves and loads the hooks, through their `state_dict` and `load_state_dict`."""

    def __init__(self, hooks: dict[str, Hook], bus: Bus, device: torch.device) -> None:
        self._hooks, self._bus, self._device = hooks, bus, device

    def encode(self, names: Iterable[str] | None = None) -> tuple[dict[str, Any], list[Span]]:
        """The state of these hooks, or of all, as JSON, and the tensors in it."""
        states, spans = {}, []
        for name in self._hooks if names is None else names:
            state = self._bus.call(name, self._hooks[name].state_dict)
            states[name], tensors = hook_state.encode(name, state, self._device)
            spans += [Span.of_tensor(key, tensor) for key, tensor in tensors.items()]
        return states, spans

    def read(
        self, stored: StoredTensors, manifest: Manifest, names: Iterable[str]
    ) -> dict[str, Any]:
        return {
            name: hook_state.decode(manifest.hooks[name], stored.whole, self._device)
            for name in names
            if manifest.hooks.get(name)
        }

    def load(self, states: dict[str, Any]) -> None:
        for name, state in states.items():
            self._bus.call(name, self._hooks[name].load_state_dict, state)


class Snapshots:
    """Knows which parts of a run have state. Each of them saves and loads its own."""

    def __init__(
        self, plan: Plan, engine: Engine, feed: Feed, progress: RunProgress, bus: Bus
    ) -> None:
        self._plan, self._engine, self.feed, self._progress = plan, engine, feed, progress
        self.hooks = HookStates(plan.hooks, bus, engine.world.device)
        self._kept_hooks = [name for name, hook in plan.hooks.items() if not hook.rewinds]

    def take(
        self, metrics: dict[str, float] | None = None, **fields: Any
    ) -> tuple[list[Span], Manifest]:
        """This rank's tensors, as views of the live ones, and the manifest with these `fields`."""
        plan, engine, progress = self._plan, self._engine, self._progress
        hooks, hook_spans = self.hooks.encode()
        engine.optimizer.adopt_edits()
        spans = engine.spans_to_save()
        if engine.world.ranks.is_main:
            spans += hook_spans
        return spans, Manifest(
            progress=progress.now,
            metrics={
                name: value for name, value in (metrics or {}).items() if math.isfinite(value)
            },
            recipe=plan.recipe.to_dict(),
            world_size=engine.world.ranks.world_size,
            precision=engine.optimizer.precision,
            vocab_size=plan.vocab_size,
            tokenizer=plan.corpus.tokenizer.fingerprint,
            data=plan.corpus.fingerprints,
            record_rules=plan.corpus.record_rules,
            optimizer=engine.optimizer.state_dict(),
            parameter_states=engine.states.state_dict(),
            hooks=hooks,
            given_hooks={name: plain_options(plan.hooks[name]) for name in plan.given_hooks},
            patches=tuple(engine.model.patches),
            merges=engine.model.merges,
            kernels=engine.kernels,
            generation_config=plan.generation_config,
            parent=plan.ancestry.parent,
            rollbacks=tuple(progress.rollbacks),
            feed=self.feed.state_dict(progress.now.samples, progress.skipped_data),
            **fields,
        )

    def take_kept(self, target: Manifest, pending: Pending) -> tuple[list[Span], Manifest]:
        """After a rollback to `target`, the state of the hooks that it did not rewind."""
        engine, names = self._engine, self._kept_hooks
        hooks, hook_spans = self.hooks.encode(names)
        states = {name: s for name, s in engine.states.state_dict().items() if s.owner in names}
        prefixes = tuple(state_key(name, "") for name in states)
        spans = [each for each in engine.states.spans_to_save() if each.key.startswith(prefixes)]
        if engine.world.ranks.is_main:
            spans += hook_spans
        rollbacks = tuple(self._progress.rollbacks)
        changes = {"hooks": hooks, "parameter_states": states, "rollbacks": rollbacks}
        # The record gets this job's data state, whose sources may not be those of `target`.
        changes |= {"recipe": self._plan.recipe.to_dict(), "data": self._plan.corpus.fingerprints}
        optimizer = engine.optimizer.state_dict()  # with the rates that those hooks have set
        return spans, target.model_copy(
            update=changes | {"pending": pending, "optimizer": optimizer}
        )

    def restore_kept(self, path: Location, manifest: Manifest) -> Damaged | None:
        """Load what `take_kept` gave. A collective."""
        names = [name for name in self._kept_hooks if name in manifest.hooks]
        hook_states: dict[str, Any] = {}

        def read() -> None:
            stored = StoredTensors(path, manifest)
            self._engine.states.load(stored, manifest.parameter_states, owners=names)
            hook_states.update(self.hooks.read(stored, manifest, names))

        if not (damage := on_all_ranks(self._engine.world, read)):
            self._engine.optimizer.updates.load_rates(manifest.optimizer.rates, names)
            self.hooks.load(hook_states)
        return damage

    def restore(
        self, path: Location, manifest: Manifest, rewinding: bool = False, branching: bool = False
    ) -> Damaged | None:
        """A collective. When `rewinding`, hooks with `rewinds = False` keep all their state.

        When `branching`, the checkpoint is another run's, whose data and optimizers may differ.
        """
        engine, progress = self._engine, self._progress
        hooks = [name for name, hook in self._plan.hooks.items() if hook.rewinds or not rewinding]
        hook_states: dict[str, Any] = {}

        def read() -> None:
            stored = StoredTensors(path, manifest)

            def read_scaling(key: str) -> torch.Tensor | None:
                return stored.whole(SCALING + key) if SCALING + key in stored.index else None

            engine.model.load(stored, manifest.patches)
            engine.optimizer.load(stored, manifest.optimizer, manifest.progress.updates, branching)
            engine.quantization.load_scaling(read_scaling, manifest.precision)
            engine.states.load(stored, manifest.parameter_states, owners=(None, *hooks))
            hook_states.update(self.hooks.read(stored, manifest, hooks))

        engine.optimizer.data_parallel.finish_gathering()
        known_states = set(engine.states)
        if damage := on_all_ranks(engine.world, read):
            for name in engine.states.keys() - known_states:
                del engine.states[name]
            return damage
        engine.optimizer.finish_loading(manifest.optimizer)
        progress.load(manifest.progress)
        engine.optimizer.updates.schedule(progress.now.total_steps)
        engine.optimizer.updates.load_rates(manifest.optimizer.rates, (None, *hooks))
        (self.feed.branch if branching else self.feed.load_state_dict)(manifest)
        self.hooks.load(hook_states)
        return None


def on_all_ranks(world: World, read: Callable[[], object]) -> Damaged | None:
    """Ranks read different bytes, so one may meet a fault that the others do not. A collective."""
    fault: Exception | None = None
    try:
        read()
    except Damaged as damage:
        fault = damage
    except InputError as error:
        fault = sendable(error)
    if refusal := world.first(fault if isinstance(fault, InputError) else None):
        raise refusal
    return world.first(fault if isinstance(fault, Damaged) else None)
