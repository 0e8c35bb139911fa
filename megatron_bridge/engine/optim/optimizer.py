"""Megatron's fp32 master weights around any optimizer: loss scaling, edits and publishing."""

from collections.abc import Container, Iterable, Iterator, Sequence
from unittest.mock import patch

import torch
from megatron.core import optimizer as megatron_optimizer
from megatron.core.optimizer import OptimizerConfig
from megatron.core.optimizer.grad_scaler import DynamicGradScaler

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.parallel import ParallelConfig
from megatron_bridge.core.optimizer_plan import OptimizerPlan
from megatron_bridge.core.precision import Precision
from megatron_bridge.core.saved_state import WEIGHTS, StoredOptimizer
from megatron_bridge.core.timeline import Timeline
from megatron_bridge.engine import low_precision
from megatron_bridge.engine.distributed.spans import SavedTensors, Span
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.kernels.gradient_buffers import mark_as_held
from megatron_bridge.engine.model.model import Model
from megatron_bridge.engine.optim.ddp import DataParallel, OptimizerSlice, ParamSlice, Replicated
from megatron_bridge.engine.optim.edits import Edit, WholeEdits
from megatron_bridge.engine.optim.fingerprints import EditLog
from megatron_bridge.engine.optim.fsdp import FullySharded
from megatron_bridge.engine.optim.gradient_scale import GradientScale
from megatron_bridge.engine.optim.statistics import squared_norms
from megatron_bridge.engine.optim.updates import Updates
from megatron_bridge.engine.optim.whole_matrices import master_weights, reduced_gradient
from megatron_bridge.errors import InputError


class Optimizer:
    def __init__(
        self,
        model: Model,
        recipe: Recipe,
        plan: OptimizerPlan,
        precision: Precision,
        timeline: Timeline,
        world: World,
    ) -> None:
        if not model.trainable_names:
            raise InputError("every parameter is frozen. Leave at least one to train.")
        kind = _data_parallel_for(recipe.parallel, precision, world)
        # Megatron's Adam only lists the master weights. Transformer Engine's or Apex's needs a GPU.
        torchs_adam = patch.object(megatron_optimizer, "USING_PYTORCH_OPTIMIZER", True)
        with world.constructing(), torchs_adam:
            self.data_parallel = kind(model, recipe.parallel, world)
            self.replicas = self.data_parallel.replicas
            self.megatron = megatron_optimizer.get_megatron_optimizer(
                _optimizer_config(
                    recipe, precision, model.config.params_dtype, is_sharded=kind.shards_optimizer
                ),
                self.replicas,
                config_overrides={},
                use_gloo_process_groups=False,
            )
        self._parts = getattr(self.megatron, "chained_optimizers", [self.megatron])
        # With a scaler, Megatron would unscale in a pass of its own, and read the device.
        self._scaler = getattr(self._parts[0], "grad_scaler", None)
        for part in self._parts:
            part.grad_scaler = None
        self.precision, self._world, self._shards = precision, world, model.shards
        self.has_gradients = False
        """Whether reduced gradients are waiting for an update."""
        self.hooks_have_gradients = False
        """Whether a hook has been given this step's gradients, and so may have changed them."""
        self.is_exposed = False
        """Whether a hook holds a parameter or the engine, and so has every step's gradients."""
        self._exposed: dict[str, OptimizerSlice] = {}
        self.slots = [slot for part in self._parts for slot in self.data_parallel.slots(part)]
        self.frozen = list(self.data_parallel.frozen())
        self.gradient_scale = GradientScale(self.slots)
        self._with_copies = [s for s in self.slots if s.live.data_ptr() != s.master.data_ptr()]
        places = {name: place for place, name in enumerate(model.shapes)}
        own_places = [places[slot.shard.name] for slot in self.slots]
        self._places = torch.tensor(own_places, dtype=torch.long, device=world.device)
        self._counts = torch.tensor([not s.is_copy for s in self.slots], device=world.device)
        self._zeros = torch.zeros(len(places), dtype=torch.float64, device=world.device)
        self.edits = EditLog()
        is_replicated = not kind.shards_optimizer
        self.updates = Updates(plan, recipe, timeline, model, self.slots, is_replicated, world)
        self._whole_edits = WholeEdits(model.shapes, self.slots, is_replicated, world)
        # A hook that goes through `run.engine` finds the groups that are really updated.
        adams = [part.optimizer for part in self._parts if part.optimizer is not None]
        for number, adam in enumerate(adams):
            adam.param_groups = [] if number else self.updates.adam_groups
        if model.exposed:
            self.expose(model.exposed)

    @property
    def loss_scale(self) -> float:
        return 1.0 if self._scaler is None else float(self._scaler.scale)

    def zero_gradients(self) -> None:
        self.gradient_scale.reset()
        self.has_gradients, self.hooks_have_gradients = False, self.is_exposed
        for replica in self.replicas:
            replica.zero_grad_buffer()

    def scale_loss(self, loss: torch.Tensor) -> torch.Tensor:
        return loss if self._scaler is None else loss.mul(self._scaler.scale)

    def update_loss_scale(self, overflowed: bool) -> None:
        if self._scaler is not None:
            self._scaler.update(overflowed)

    def collect_gradients(self) -> None:
        """Hand the gradients to the master weights, still multiplied by the loss scale."""
        self.data_parallel.prepare_gradients(self.megatron)
        self.has_gradients = True

    def squared_gradient_norms(self) -> torch.Tensor:
        """This rank's part of each parameter's squared norm, in the order of `Model.shapes`."""
        if not self.slots:
            return self._zeros
        squares = squared_norms([s.master.grad for s in self.slots if s.master.grad is not None])
        # A copy counts zero times, which still lets its NaN or infinity through.
        return self._zeros.index_put((self._places,), squares * self._counts)

    def update(self, samples: int, clipping: float = 1.0) -> None:
        """Apply the gradients of a batch of `samples`, times `clipping`, and advance the LR."""
        self.adopt_edits()
        self.has_gradients = False
        with self.edits.paused():
            self.updates.step(samples, self.gradient_scale.take() * clipping)
            self._copy_masters_to_weights()
            for replica in self.replicas:
                config = replica.ddp_config
                is_gathered_later = config.overlap_param_gather and not config.use_megatron_fsdp
                if config.use_distributed_optimizer and not is_gathered_later:
                    replica.start_param_sync()

    def edit_gradients(self, names: Sequence[str], edit: Edit, seed: int) -> None:
        """A collective."""
        self.gradient_scale.apply()
        self._whole_edits.apply(names, reduced_gradient, edit, seed)

    def edit_weights(self, names: Sequence[str], edit: Edit, seed: int) -> None:
        """A collective."""
        self.data_parallel.finish_gathering()
        self.adopt_edits()
        with self.edits.paused():
            self._whole_edits.apply(names, master_weights, edit, seed)
            self.publish_weights()

    def expose(self, names: Container[str]) -> None:
        """A hook holds these parameters, and may edit them at any time."""
        self.is_exposed = self.hooks_have_gradients = True
        self._exposed |= {s.shard.name: s for s in self._with_copies if s.shard.name in names}
        for shard in self._shards:
            if shard.name in names:
                mark_as_held(shard.parameter)
        has_owners = self.data_parallel.shards_optimizer or self.updates.needs_whole_matrices
        if has_owners and not self.precision.quantized_params:
            self.edits.watch(
                s for s in self._shards if s.name in names and s.parameter.requires_grad
            )
        self.gradient_scale.show()  # the hook may read `main_grad` next

    def adopt_edits(self, slots: Iterable[OptimizerSlice] | None = None) -> None:
        """Copy edited weights to their masters, or the next update would undo the edit."""
        for slot in self._exposed.values() if slots is None else slots:
            live, master = slot.live, slot.master.detach()
            torch.where(master.to(live.dtype) == live, master, live, out=master)

    def publish_weights(self) -> None:
        """Set every rank's live weights from the master weights. A collective."""
        self.data_parallel.finish_gathering()
        self._copy_masters_to_weights()
        self.data_parallel.publish()

    @torch.no_grad()
    def _copy_masters_to_weights(self) -> None:
        if self.precision.quantized_params:
            for part in self._parts:  # the ranks agree on each weight's scale
                part._copy_main_params_to_model_params()
        elif slots := self._with_copies:
            torch._foreach_copy_([slot.live for slot in slots], [slot.master for slot in slots])

    def spans_to_save(self) -> Iterator[Span]:
        """The weights and the optimizer's state. Over all ranks, each element appears once."""
        yield from _weight_spans(each for each in (*self.slots, *self.frozen) if not each.is_copy)
        yield from self.updates.spans_to_save()

    def state_dict(self) -> StoredOptimizer:
        scaler = None
        if isinstance(self._scaler, DynamicGradScaler):
            scaler = {key: float(value) for key, value in self._scaler.state_dict().items()}
        return self.updates.state_dict(scaler)

    def load(
        self, saved: SavedTensors, state: StoredOptimizer, updates: int, branching: bool = False
    ) -> None:
        """Read this rank's weights and state. Once all ranks have, call `finish_loading`."""
        self.updates.load(saved, state, updates, branching)
        saved.fill(_weight_spans((*self.slots, *self.frozen)))
        for slot in self.slots:  # or the old live weights would be taken for a hook's edits
            slot.live.copy_(slot.master.detach())

    def finish_loading(self, state: StoredOptimizer) -> None:
        """Publish the loaded weights, and load fp16's loss scale. A collective."""
        self.publish_weights()
        self.edits.restart()
        scaler, saved = self._scaler, state.loss_scaler
        if saved is None or not isinstance(scaler, DynamicGradScaler):
            return
        counts = {
            # Past the end of a shortened window, the scale would never grow again.
            "growth_tracker": min(int(saved["growth_tracker"]), scaler.growth_interval - 1),
            "hysteresis_tracker": int(saved["hysteresis_tracker"]),
        }
        with self._world.constructing():
            scaler.load_state_dict({"scale": scaler.scale.new_tensor([saved["scale"]]), **counts})


def _weight_spans(parts: Iterable[ParamSlice]) -> Iterator[Span]:
    """A trained weight is stored once, as its fp32 master. A frozen one has no master."""
    for part in parts:
        values = part.master if isinstance(part, OptimizerSlice) else part.live
        yield Span.of_shard(WEIGHTS + part.shard.name, part.shard, values, part.start)


def _optimizer_config(
    recipe: Recipe, precision: Precision, dtype: torch.dtype, is_sharded: bool
) -> OptimizerConfig:
    return OptimizerConfig(
        lr=recipe.optimizer.lr,
        use_distributed_optimizer=is_sharded,
        params_dtype=dtype,
        bf16=precision.dtype == "bf16",
        fp16=precision.dtype == "fp16",
        **low_precision.optimizer_options(precision),
    )


def _data_parallel_for(
    parallel: ParallelConfig, precision: Precision, world: World
) -> type[DataParallel]:
    if precision.quantized_params:
        return DataParallel
    # With one data-parallel rank, a reduce-scatter and an all-gather would only copy.
    if parallel.shard == "none" or world.groups.dp_cp.size() == 1:
        return Replicated
    return FullySharded if parallel.uses_fsdp else DataParallel
