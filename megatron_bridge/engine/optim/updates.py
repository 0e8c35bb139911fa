"""Turns gradients into new master weights: each parameter's optimizer, its rates and its state."""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.core.optimizer_plan import OptimizerPlan, changed_classes, labels_to_store
from megatron_bridge.core.saved_state import StoredOptimizer, StoredRate
from megatron_bridge.core.timeline import Timeline
from megatron_bridge.engine.distributed.spans import SavedTensors, Span
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.model.model import Model
from megatron_bridge.engine.optim.ddp import OptimizerSlice
from megatron_bridge.engine.optim.lr_schedule import LRSchedule
from megatron_bridge.engine.optim.rates import Rates
from megatron_bridge.engine.optim.updaters.building import build_updaters
from megatron_bridge.engine.optim.updaters.flat import FusedAdamW
from megatron_bridge.engine.optim.updaters.stored_state import StateReader
from megatron_bridge.errors import InputError
from megatron_bridge.seeds import derive_seed


class Updates:
    def __init__(
        self,
        plan: OptimizerPlan,
        recipe: Recipe,
        timeline: Timeline,
        model: Model,
        slots: Sequence[OptimizerSlice],
        is_replicated: bool,
        world: World,
    ) -> None:
        self._plan, self._recipe, self._timeline, self._world = plan, recipe, timeline, world
        settings = plan.settings(model.shapes, model.vocab_size)
        self._settings = {name: settings[name] for name in model.trainable_names}
        self.updaters = build_updaters(plan, self._settings, model, slots, is_replicated, world)
        self._adams = [each.instance for each in self.updaters if isinstance(each, FusedAdamW)]
        self.adam_groups: list[dict[str, Any]] = []
        """The built-in AdamW's parameter groups. The list is changed in place."""
        self._rates = Rates(self._settings)
        self._count = self._samples = 0
        self._late_starts: dict[str, int] = {}
        self.schedule(timeline.end()[0])

    @property
    def needs_whole_matrices(self) -> bool:
        return not all(each.choice.is_elementwise for each in self._settings.values())

    def schedule(self, total_steps: int) -> None:
        """Build the LR schedule, at the position of the updates that have been applied."""
        lengths = self._timeline.lr_schedule_lengths(self._recipe.scheduler, total_steps)
        self._schedule = LRSchedule(self._recipe, lengths, self._plan.lr_decay)
        self._apply_rates()

    def change_rates(self, changes: Iterable[StoredRate]) -> None:
        self._rates.change(changes)
        self._apply_rates()

    def load_rates(self, saved: Iterable[StoredRate], hooks: Container[str | None]) -> None:
        self._rates.load(saved, hooks)
        self._apply_rates()

    def lr_metrics(self) -> dict[str, float]:
        """The rates of the next update, before any group's `lr_mult`."""
        factors = self._rates.lr_factors()
        lr = self._lr_set_directly(self._lr * factors.pop("*"))
        return {"lr": lr} | {f"lr/{pattern}": lr * factor for pattern, factor in factors.items()}

    def step(self, samples: int, gradient_factor: float) -> None:
        """A collective, if some class needs whole matrices."""
        seed = derive_seed(self._recipe.seed, "optimizer", self._count)
        for updater in self.updaters:
            updater.step(self._lr, gradient_factor, seed)
        self._count += 1
        self._samples += samples
        self._set_lr()

    def spans_to_save(self) -> Iterator[Span]:
        for updater in self.updaters:
            yield from updater.spans_to_save()

    def state_dict(self, loss_scaler: dict[str, float] | None) -> StoredOptimizer:
        return StoredOptimizer(
            updated_samples=self._samples,
            late_starts=self._late_starts,
            loss_scaler=loss_scaler,
            classes=labels_to_store(self._settings) if self._count else {},
            rates=tuple(self._rates.in_force),
            earlier_lengths=self._timeline.past.earlier_lengths,
        )

    def load(
        self, saved: SavedTensors, state: StoredOptimizer, updates: int, branching: bool = False
    ) -> None:
        """Call `schedule` afterwards. In a branch, a parameter with a new class starts afresh."""
        labels = state.labels(saved.index)
        if not branching and (changes := list(changed_classes(labels, self._settings))):
            raise InputError(
                f"{saved.path} cannot go on with this recipe, which changes {changes[0]}. Undo "
                "that, or choose another run_dir, and give this run as branch_from or init_from."
            )
        kept = {n for n, each in self._settings.items() if labels.get(n) == each.choice.label}
        self._count, self._samples = updates, state.updated_samples
        starts = {n: state.late_starts.get(n, 0) if n in kept else updates for n in self._settings}
        self._late_starts = {name: start for name, start in starts.items() if start}
        reader = StateReader(saved, kept, lambda name: updates - starts[name], self._world.device)
        for updater in self.updaters:
            updater.load(reader)
        reader.finish()

    def _apply_rates(self) -> None:
        rates = self._rates.by_parameter()
        for updater in self.updaters:
            updater.set_rates(rates)
        self.adam_groups[:] = [g for adam in self._adams for g in adam.optimizer.param_groups]
        self._set_lr()

    def _set_lr(self) -> None:
        self._lr = self._schedule.after(self._count, self._samples)
        for adam in self._adams:
            adam.set_lr(self._lr)

    def _lr_set_directly(self, usual: float) -> float:
        """The rate that a hook has written into Megatron's `param_groups`, or else `usual`."""
        groups = (each for adam in self._adams for each in adam.rates_of_groups(self._lr))
        written = [(abs(due - usual), g["lr"]) for g, due, _ in groups if g["lr"] != due]
        if written and len(self._adams) < len(self.updaters):
            raise InputError(
                "a hook set AdamW's learning rate through run.engine, which does not reach this "
                "run's other optimizers. Use run.request_lr_scale."
            )
        return float(min(written)[1]) if written else usual
