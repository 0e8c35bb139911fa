"""Megatron's AdamW with fp32 master weights: loss scaling, the update, and its saved state."""

from collections.abc import Container, Iterable, Iterator
from unittest.mock import patch

import torch
from megatron.core import optimizer as megatron_optimizer
from megatron.core.optimizer import OptimizerConfig
from megatron.core.optimizer.grad_scaler import DynamicGradScaler

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.parallel import ParallelConfig
from megatron_bridge.core.precision import Precision
from megatron_bridge.core.saved_state import WEIGHTS, StoredOptimizer, moment_key, stored_moments
from megatron_bridge.core.timeline import Timeline
from megatron_bridge.engine import low_precision
from megatron_bridge.engine.distributed.spans import SavedTensors, Span
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.kernels.gradient_buffers import mark_as_held
from megatron_bridge.engine.model.model import Model
from megatron_bridge.engine.optim import lr_schedule
from megatron_bridge.engine.optim.ddp import DataParallel, OptimizerSlice, ParamSlice, Replicated
from megatron_bridge.engine.optim.fingerprints import EditLog
from megatron_bridge.engine.optim.fsdp import FullySharded
from megatron_bridge.engine.optim.gradient_scale import GradientScale
from megatron_bridge.errors import InputError

MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    def __init__(
        self, model: Model, recipe: Recipe, precision: Precision, timeline: Timeline, world: World
    ) -> None:
        if not model.trainable_names:
            raise InputError("every parameter is frozen. Leave at least one to train.")
        kind = _data_parallel_for(recipe.parallel, precision, world)
        # Megatron prefers Transformer Engine's or Apex's Adam, which count steps by group, take no
        # gradient scale and need a GPU.
        torchs_adam = patch.object(megatron_optimizer, "USING_PYTORCH_OPTIMIZER", True)
        with world.constructing(), torchs_adam:
            self.data_parallel = kind(model, recipe.parallel, world)
            self.replicas = self.data_parallel.replicas
            self.megatron = megatron_optimizer.get_megatron_optimizer(
                _optimizer_config(
                    recipe, precision, model.config.params_dtype, is_sharded=kind.shards_optimizer
                ),
                self.replicas,
                config_overrides=lr_schedule.group_overrides(
                    model, recipe, self.data_parallel.shard_of
                ),
                use_gloo_process_groups=False,
            )
        self._parts = getattr(self.megatron, "chained_optimizers", [self.megatron])
        self._adams = [part.optimizer for part in self._parts if part.optimizer is not None]
        for adam in self._adams:
            for group in adam.param_groups:
                group["fused"] = True  # Megatron leaves it unfused
        # With a scaler, Megatron would unscale in a pass of its own, and read the device.
        self._scaler = getattr(self._parts[0], "grad_scaler", None)
        for part in self._parts:
            part.grad_scaler = None
        self.precision, self._recipe, self._world = precision, recipe, world
        self._shards, self._trained_names = model.shards, model.trainable_names
        self.has_gradients = False
        """Whether reduced gradients are waiting for an update."""
        self._updated_samples = 0
        self._late_starts: dict[str, int] = {}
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
        self._timeline = timeline
        self.schedule(total_steps=timeline.end()[0], updates=0)
        self.expose(model.exposed)

    def schedule(self, total_steps: int, updates: int) -> None:
        """Build the LR schedule, and advance it past the updates that have been applied."""
        lengths = self._timeline.lr_schedule_lengths(self._recipe.scheduler, total_steps)
        self._counts_samples = lengths.unit == "samples"
        self.scheduler = lr_schedule.build_scheduler(self.megatron, self._recipe, lengths)
        self.scheduler.step(self._updated_samples if self._counts_samples else updates)

    @property
    def lr(self) -> float:
        """The learning rate of the next update, before any group's `lr_mult`."""
        return float(self.scheduler.get_lr({}))

    @property
    def loss_scale(self) -> float:
        return 1.0 if self._scaler is None else float(self._scaler.scale)

    def zero_gradients(self) -> None:
        self.gradient_scale.reset()
        self.has_gradients = False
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
        divisor = self.gradient_scale.take_divisor(clipping, self._world.device)
        with self.edits.paused():
            for adam in self._adams:
                adam.grad_scale = divisor
                adam.step()
            self._copy_masters_to_weights()
            for replica in self.replicas:
                config = replica.ddp_config
                is_gathered_later = config.overlap_param_gather and not config.use_megatron_fsdp
                if config.use_distributed_optimizer and not is_gathered_later:
                    replica.start_param_sync()
        self._updated_samples += samples
        self.scheduler.step(samples if self._counts_samples else 1)

    def expose(self, names: Container[str]) -> None:
        """A hook holds these parameters, and may edit them at any time."""
        self._exposed |= {s.shard.name: s for s in self._with_copies if s.shard.name in names}
        for shard in self._shards:
            if shard.name in names:
                mark_as_held(shard.parameter)
        if self.data_parallel.shards_optimizer and not self.precision.quantized_params:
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
        """The weights and Adam's moments. Over all ranks, each element appears once."""
        slots = [slot for slot in self.slots if not slot.is_copy]
        return self._spans(slots, [part for part in self.frozen if not part.is_copy])

    def state_dict(self) -> StoredOptimizer:
        scaler = None
        if isinstance(self._scaler, DynamicGradScaler):
            scaler = {key: float(value) for key, value in self._scaler.state_dict().items()}
        return StoredOptimizer(
            updated_samples=self._updated_samples, late_starts=self._late_starts, loss_scaler=scaler
        )

    def load(self, saved: SavedTensors, state: StoredOptimizer, updates: int) -> None:
        """Read this rank's weights and moments. Once all ranks have, call `finish_loading`.

        Megatron's own loading gives all parameters one shared count of steps, and the run drifts.
        """
        with_moments = stored_moments(saved.index)
        self._updated_samples, self._late_starts = state.updated_samples, {}
        for name in self._trained_names:
            start = state.late_starts.get(name, 0) if name in with_moments else updates
            if start:
                self._late_starts[name] = start
        for slot in self.slots:
            slot.adam_state.clear()
            if slot.shard.name in with_moments:
                slot.adam_state.update({each: torch.zeros_like(slot.master) for each in MOMENTS})
                steps = updates - self._late_starts.get(slot.shard.name, 0)
                slot.adam_state["step"] = slot.master.new_tensor(steps)
        saved.fill(self._spans(self.slots, self.frozen))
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

    @staticmethod
    def _spans(slots: list[OptimizerSlice], frozen: list[ParamSlice]) -> Iterator[Span]:
        """A trained weight is stored once, as its fp32 master. A frozen one has no master."""
        for slot in slots:
            name = slot.shard.name
            yield Span.of_shard(WEIGHTS + name, slot.shard, slot.master, slot.start)
            if slot.adam_state:
                for moment in MOMENTS:
                    values = slot.adam_state[moment]
                    yield Span.of_shard(moment_key(moment, name), slot.shard, values, slot.start)
        for part in frozen:
            yield Span.of_shard(WEIGHTS + part.shard.name, part.shard, part.live, part.start)


def _optimizer_config(
    recipe: Recipe, precision: Precision, dtype: torch.dtype, is_sharded: bool
) -> OptimizerConfig:
    settings = recipe.optimizer
    return OptimizerConfig(
        lr=settings.lr,
        min_lr=settings.min_lr,
        weight_decay=settings.weight_decay,
        adam_beta1=settings.betas[0],
        adam_beta2=settings.betas[1],
        adam_eps=settings.eps,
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


def squared_norms(tensors: list[torch.Tensor]) -> torch.Tensor:
    """The squared norm of each flat tensor, in fp64, without synchronizing with the device."""
    if tensors[0].is_cuda:
        return torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.float32)).double().square()
    # On a CPU, `norm` sums in one pass, and is off by a percent for the largest tensors.
    return torch.stack([_dot_in_parts(tensor) for tensor in tensors]).double()


def _dot_in_parts(tensor: torch.Tensor, size: int = 1 << 20) -> torch.Tensor:
    if len(tensor) > size:
        return torch.stack([_dot_in_parts(part, size) for part in tensor.split(size)]).sum()
    tensor = tensor.float()
    return torch.dot(tensor, tensor)
