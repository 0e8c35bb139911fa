"""Megatron's optimizer, with its update split in parts and its state within reach."""

from collections.abc import Container, Iterable
from typing import Any

import torch
from megatron.core.optimizer import get_megatron_optimizer
from megatron.core.optimizer.grad_scaler import DynamicGradScaler

from megatron_bridge.config.errors import InputError
from megatron_bridge.config.parallel import ParallelConfig
from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.timeline import RateLengths
from megatron_bridge.core.precision import Precision
from megatron_bridge.engine import optimizer_setup as setup
from megatron_bridge.engine.data_parallel import DataParallel, Replicated, Slot
from megatron_bridge.engine.fully_sharded import FullySharded
from megatron_bridge.engine.model import Model
from megatron_bridge.engine.world import World

MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    def __init__(self, model: Model, recipe: Recipe, precision: Precision, world: World) -> None:
        if not model.trainable_names:
            raise InputError("every parameter is frozen. Leave at least one to train.")
        kind = _data_parallel_for(recipe.parallel, precision, world)
        with world.constructing():
            self._data_parallel = kind(model, recipe.parallel, world)
            self.replicas = self._data_parallel.replicas
            self.megatron = get_megatron_optimizer(
                setup.optimizer_config(
                    recipe, precision, model.config.params_dtype, is_sharded=kind.shards_optimizer
                ),
                self.replicas,
                config_overrides=setup.group_overrides(model, recipe, self._data_parallel.shard_of),
                use_gloo_process_groups=False,
            )
        self._parts = getattr(self.megatron, "chained_optimizers", [self.megatron])
        for part in self._parts:
            if isinstance(part.optimizer, torch.optim.AdamW):  # Megatron leaves it unfused
                for group in part.optimizer.param_groups:
                    group["fused"] = True
        self.precision, self._recipe, self._world = precision, recipe, world
        self.updated_samples = 0
        self.late_starts: dict[str, int] = {}
        self._exposed: dict[str, Slot] = {}
        self.slots = [slot for part in self._parts for slot in self._data_parallel.slots(part)]
        self.frozen = list(self._data_parallel.frozen())
        self._counted = [slot for slot in self.slots if not slot.is_copy]
        places = {name: place for place, name in enumerate(model.shapes)}
        self._places = torch.tensor(
            [places[slot.shard.name] for slot in self.slots],
            dtype=torch.long,
            device=world.device,
        )
        self._counts = torch.tensor([not s.is_copy for s in self.slots], device=world.device)
        self._zeros = torch.zeros(len(places), dtype=torch.float64, device=world.device)

    def schedule(self, lengths: RateLengths, updates: int) -> None:
        """Lay out the rate's schedule, and go to where the applied updates have brought it."""
        self._counts_samples = lengths.unit == "samples"
        self.scheduler = setup.build_scheduler(self.megatron, self._recipe, lengths)
        self.scheduler.step(self.updated_samples if self._counts_samples else updates)

    @property
    def lr(self) -> float:
        """The rate of the next update, before any group's `lr_mult`."""
        return float(self.scheduler.get_lr({}))

    @property
    def loss_scale(self) -> float:
        return float(self.megatron.get_loss_scale()) if self.precision.dtype == "fp16" else 1.0

    def close(self) -> None:
        self._data_parallel.close()

    def zero_gradients(self) -> None:
        for replica in self.replicas:
            replica.zero_grad_buffer()

    def scale_loss(self, loss: torch.Tensor) -> torch.Tensor:
        if self.precision.dtype != "fp16":
            return loss
        scaled: torch.Tensor = self.megatron.scale_loss(loss)
        return scaled

    def unscale_gradients(self) -> None:
        """Hand the gradients to the master weights. In fp16 this also moves the loss scale."""
        self._data_parallel.prepare_gradients(self.megatron)

    def gradients(self) -> list[torch.Tensor]:
        """This rank's share of the gradients. Over all ranks, each element appears once."""
        return [slot.master.grad for slot in self._counted if slot.master.grad is not None]

    def squared_gradient_norms(self) -> torch.Tensor:
        """This rank's share of each whole parameter's, in the order of `Model.shapes`."""
        if not self.slots:
            return self._zeros
        squares = squared_norms([s.master.grad for s in self.slots if s.master.grad is not None])
        # A copy counts zero times, which still lets its NaN or infinity through.
        return self._zeros.index_put((self._places,), squares * self._counts)

    def multiply_gradients(self, factor: float) -> None:
        gradients = [slot.master.grad for slot in self.slots if slot.master.grad is not None]
        if gradients and factor != 1.0:
            torch._foreach_mul_(gradients, factor)

    def update(self, samples: int) -> None:
        """Apply the gradients of a batch of `samples`, and move the rate on."""
        self.adopt_edits()
        self.megatron.step_with_ready_grads()
        self.updated_samples += samples
        self.scheduler.step(samples if self._counts_samples else 1)

    def expose(self, names: Container[str]) -> None:
        """A hook holds these parameters, and may edit them at any time."""
        apart = (s for s in self.slots if s.live.data_ptr() != s.master.data_ptr())
        self._exposed |= {slot.shard.name: slot for slot in apart if slot.shard.name in names}

    def adopt_edits(self, slots: Iterable[Slot] | None = None) -> None:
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
        for slot in self.slots:
            slot.live.copy_(slot.master.detach())
        for part in self._parts if self.precision.quantized_params else ():
            with torch.no_grad():  # the ranks agree on each weight's scale
                part._copy_main_params_to_model_params()
        self._data_parallel.publish()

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
        for part in self._parts:
            if part.optimizer is not None and not isinstance(part.optimizer, torch.optim.AdamW):
                for group in part.optimizer.param_groups:
                    group["step"] = updates  # where Transformer Engine and Apex count

    def scaler_state(self) -> dict[str, float] | None:
        states = [scaler.state_dict() for scaler in self._dynamic_scalers()]
        return {key: float(value) for key, value in states[0].items()} if states else None

    def load_scaler_state(self, state: dict[str, float]) -> None:
        for scaler in self._dynamic_scalers():
            # Past the end of a shortened window, the scale would never grow again.
            growth = min(int(state["growth_tracker"]), scaler.growth_interval - 1)
            counts = {
                "growth_tracker": growth,
                "hysteresis_tracker": int(state["hysteresis_tracker"]),
            }
            with self._world.constructing():
                scaler.load_state_dict(
                    {"scale": scaler.scale.new_tensor([state["scale"]]), **counts}
                )

    def _dynamic_scalers(self) -> list[Any]:
        scalers = [getattr(part, "grad_scaler", None) for part in self._parts]
        return [scaler for scaler in scalers if isinstance(scaler, DynamicGradScaler)]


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
