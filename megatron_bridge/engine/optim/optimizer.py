"""Megatron's optimizer, with its update split in parts and its state within reach."""

from collections.abc import Container, Iterable
from unittest.mock import patch

import torch
from megatron.core import optimizer as megatron_optimizer
from megatron.core.optimizer.grad_scaler import DynamicGradScaler

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.parallel import ParallelConfig
from megatron_bridge.core.precision import Precision
from megatron_bridge.core.timeline import LRScheduleLengths
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.kernels.gradient_buffers import mark_as_held
from megatron_bridge.engine.model.model import Model
from megatron_bridge.engine.optim import lr_schedule
from megatron_bridge.engine.optim.ddp import DataParallel, OptimizerSlice, Replicated
from megatron_bridge.engine.optim.fsdp import FullySharded
from megatron_bridge.engine.optim.gradient_scale import GradientScale
from megatron_bridge.errors import InputError

MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    def __init__(self, model: Model, recipe: Recipe, precision: Precision, world: World) -> None:
        if not model.trainable_names:
            raise InputError("every parameter is frozen. Leave at least one to train.")
        kind = _data_parallel_for(recipe.parallel, precision, world)
        # Megatron prefers Transformer Engine's or Apex's Adam, which count steps by group, take no
        # gradient scale and need a GPU.
        torchs_adam = patch.object(megatron_optimizer, "USING_PYTORCH_OPTIMIZER", True)
        with world.constructing(), torchs_adam:
            self._data_parallel = kind(model, recipe.parallel, world)
            self.replicas = self._data_parallel.replicas
            self.megatron = megatron_optimizer.get_megatron_optimizer(
                lr_schedule.optimizer_config(
                    recipe, precision, model.config.params_dtype, is_sharded=kind.shards_optimizer
                ),
                self.replicas,
                config_overrides=lr_schedule.group_overrides(
                    model, recipe, self._data_parallel.shard_of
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
        self._shards = model.shards
        self.updated_samples = 0
        self.late_starts: dict[str, int] = {}
        self._exposed: dict[str, OptimizerSlice] = {}
        self.slots = [slot for part in self._parts for slot in self._data_parallel.slots(part)]
        self.frozen = list(self._data_parallel.frozen())
        self.gradient_scale = GradientScale(self.slots)
        self._with_copies = [s for s in self.slots if s.live.data_ptr() != s.master.data_ptr()]
        self._counted = [slot for slot in self.slots if not slot.is_copy]
        places = {name: place for place, name in enumerate(model.shapes)}
        self._places = torch.tensor(
            [places[slot.shard.name] for slot in self.slots],
            dtype=torch.long,
            device=world.device,
        )
        self._counts = torch.tensor([not s.is_copy for s in self.slots], device=world.device)
        self._zeros = torch.zeros(len(places), dtype=torch.float64, device=world.device)

    def schedule(self, lengths: LRScheduleLengths, updates: int) -> None:
        """Lay out the rate's schedule, and go to where the applied updates have brought it."""
        self._counts_samples = lengths.unit == "samples"
        self.scheduler = lr_schedule.build_scheduler(self.megatron, self._recipe, lengths)
        self.scheduler.step(self.updated_samples if self._counts_samples else updates)

    @property
    def lr(self) -> float:
        """The rate of the next update, before any group's `lr_mult`."""
        return float(self.scheduler.get_lr({}))

    @property
    def loss_scale(self) -> float:
        return 1.0 if self._scaler is None else float(self._scaler.scale)

    def close(self) -> None:
        self._data_parallel.close()

    def zero_gradients(self) -> None:
        self.gradient_scale.reset()
        for replica in self.replicas:
            replica.zero_grad_buffer()

    def scale_loss(self, loss: torch.Tensor) -> torch.Tensor:
        if self._scaler is None:
            return loss
        scaled: torch.Tensor = self._scaler.scale * loss
        return scaled

    def update_loss_scale(self, overflowed: bool) -> None:
        if self._scaler is not None:
            self._scaler.update(overflowed)

    def collect_gradients(self) -> None:
        """Hand the gradients to the master weights, still multiplied by the loss scale."""
        self._data_parallel.prepare_gradients(self.megatron)

    def gradients(self) -> list[torch.Tensor]:
        """This rank's share, up to `gradient_scale`. Over all ranks, each element appears once."""
        return [slot.master.grad for slot in self._counted if slot.master.grad is not None]

    def squared_gradient_norms(self) -> torch.Tensor:
        """This rank's share of each whole parameter's, in the order of `Model.shapes`."""
        if not self.slots:
            return self._zeros
        squares = squared_norms([s.master.grad for s in self.slots if s.master.grad is not None])
        # A copy counts zero times, which still lets its NaN or infinity through.
        return self._zeros.index_put((self._places,), squares * self._counts)

    def update(self, samples: int, clipping: float = 1.0) -> None:
        """Apply the gradients of a batch of `samples`, times `clipping`, and move the rate on."""
        self.adopt_edits()
        divisor = self.gradient_scale.take_divisor(clipping, self._world.device)
        for adam in self._adams:
            adam.grad_scale = divisor
            adam.step()
        self._copy_masters_to_weights()
        for replica in self.replicas:
            config = replica.ddp_config
            is_gathered_later = config.overlap_param_gather and not config.use_megatron_fsdp
            if config.use_distributed_optimizer and not is_gathered_later:
                replica.start_param_sync()
        self.updated_samples += samples
        self.scheduler.step(samples if self._counts_samples else 1)

    def expose(self, names: Container[str]) -> None:
        """A hook holds these parameters, and may edit them at any time."""
        self._exposed |= {s.shard.name: s for s in self._with_copies if s.shard.name in names}
        for shard in self._shards:
            if shard.name in names:
                mark_as_held(shard.parameter)
        self.gradient_scale.show()  # it may be about to look at `main_grad`

    def adopt_edits(self, slots: Iterable[OptimizerSlice] | None = None) -> None:
        """Copy edited weights to their masters, or the next update would undo the edit."""
        for slot in self._exposed.values() if slots is None else slots:
            live, master = slot.live, slot.master.detach()
            torch.where(master.to(live.dtype) == live, master, live, out=master)

    def finish_gathering(self) -> None:
        """Before writing to the live values of a slot or a frozen share. A collective."""
        self._data_parallel.finish_gathering()

    def publish_weights(self) -> None:
        """Set every rank's live weights from the master weights. A collective."""
        self.finish_gathering()
        self._copy_masters_to_weights()
        self._data_parallel.publish()

    @torch.no_grad()
    def _copy_masters_to_weights(self) -> None:
        if self.precision.quantized_params:
            for part in self._parts:  # the ranks agree on each weight's scale
                part._copy_main_params_to_model_params()
        elif slots := self._with_copies:
            torch._foreach_copy_([slot.live for slot in slots], [slot.master for slot in slots])

    def reset_moments(self, names: Container[str], updates: int) -> None:
        """Make room for the moments of `names`, as of `updates`. Other parameters start afresh.

        Megatron's own loading gives all parameters one shared count of steps, and the run drifts.
        """
        for slot in self.slots:
            slot.adam_state.clear()
            if slot.shard.name in names:
                slot.adam_state.update({each: torch.zeros_like(slot.master) for each in MOMENTS})
                steps = updates - self.late_starts.get(slot.shard.name, 0)
                slot.adam_state["step"] = slot.master.new_tensor(steps)

    def scaler_state(self) -> dict[str, float] | None:
        if not isinstance(self._scaler, DynamicGradScaler):
            return None
        return {key: float(value) for key, value in self._scaler.state_dict().items()}

    def load_scaler_state(self, state: dict[str, float]) -> None:
        if not isinstance(scaler := self._scaler, DynamicGradScaler):
            return
        counts = {
            # Past the end of a shortened window, the scale would never grow again.
            "growth_tracker": min(int(state["growth_tracker"]), scaler.growth_interval - 1),
            "hysteresis_tracker": int(state["hysteresis_tracker"]),
        }
        with self._world.constructing():
            scaler.load_state_dict({"scale": scaler.scale.new_tensor([state["scale"]]), **counts})


def _data_parallel_for(
    parallel: ParallelConfig, precision: Precision, world: World
) -> type[DataParallel]:
    if precision.quantized_params:
        return DataParallel
    # With nobody to share with, scattering and gathering would only copy.
    if parallel.shard == "none" or world.groups.dp_cp.size() == 1:
        return Replicated
    return FullySharded if parallel.uses_fsdp else DataParallel


def squared_norms(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Of flat tensors, in fp64, without a read from the device."""
    if tensors[0].is_cuda:
        return torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.float32)).double().square()
    # On a CPU, `norm` sums in one pass, and is off by a percent for the largest tensors.
    return torch.stack([_dot_in_parts(tensor) for tensor in tensors]).double()


def _dot_in_parts(tensor: torch.Tensor, size: int = 1 << 20) -> torch.Tensor:
    if len(tensor) > size:
        return torch.stack([_dot_in_parts(part, size) for part in tensor.split(size)]).sum()
    tensor = tensor.float()
    return torch.dot(tensor, tensor)
