"""Megatron's DDP, distributed optimizer and rate scheduler, with the update split in parts."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.optimizer_config import ParamKey, ParamPredicate
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from megatron_bridge.config.errors import InputError, RecipeError
from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections import ParameterGroup
from megatron_bridge.config.timeline import RateLengths
from megatron_bridge.core.patterns import matching
from megatron_bridge.core.precision import Precision
from megatron_bridge.engine.model import Model
from megatron_bridge.engine.shards import Shard
from megatron_bridge.engine.world import World


@dataclass(frozen=True, eq=False)
class Slot:
    """The run of a flattened shard that this data-parallel rank updates."""

    shard: Shard
    start: int
    master: torch.Tensor
    """In fp32. Its `grad` is the reduced gradient, which `parameter.main_grad` is not."""

    @property
    def live(self) -> torch.Tensor:
        """The same elements of the parameter that the model computes with."""
        return self.shard.parameter.detach().view(-1)[self.start : self.start + len(self.master)]


class Optimizer:
    def __init__(
        self, model: Model, recipe: Recipe, precision: Precision, lengths: RateLengths, world: World
    ) -> None:
        if not model.trainable_names:
            raise InputError("every parameter is frozen. Leave at least one to train.")
        overrides = _group_overrides(model, recipe)
        with world.constructing():
            self.replicas = _replicate(model, recipe, world)
            self.megatron = get_megatron_optimizer(
                _optimizer_config(recipe, precision, model.config.params_dtype),
                self.replicas,
                config_overrides=overrides,
                use_gloo_process_groups=False,
            )
        for part in self.megatron.chained_optimizers:
            if isinstance(part.optimizer, torch.optim.AdamW):  # Megatron leaves it unfused
                for group in part.optimizer.param_groups:
                    group["fused"] = True
        self.scheduler = _scheduler(self.megatron, recipe, lengths)
        self.slots = _slots(self.megatron, model)
        self._counts_samples = lengths.unit == "samples"
        self._counted = [slot for slot in self.slots if not slot.shard.is_copy]
        places = {name: place for place, name in enumerate(model.shapes)}
        self._places = torch.tensor(
            [places[slot.shard.name] for slot in self._counted],
            dtype=torch.long,
            device=world.device,
        )
        self._zeros = torch.zeros(len(places), dtype=torch.float64, device=world.device)

    @property
    def lr(self) -> float:
        """The rate of the next update, before any group's `lr_mult`."""
        return float(self.scheduler.get_lr({}))

    def zero_gradients(self) -> None:
        for replica in self.replicas:
            replica.zero_grad_buffer()

    def scale_loss(self, loss: torch.Tensor) -> torch.Tensor:
        scaled: torch.Tensor = self.megatron.scale_loss(loss)
        return scaled

    def unscale_gradients(self) -> None:
        """Hand the gradients to the master weights. In fp16 this also moves the loss scale."""
        self.megatron.prepare_grads()

    def gradients(self) -> list[torch.Tensor]:
        """This rank's share of the gradients. Over all ranks, each element appears once."""
        return [slot.master.grad for slot in self._counted if slot.master.grad is not None]

    def weights(self) -> list[torch.Tensor]:
        """The master weights that go with `gradients`."""
        return [slot.master.detach() for slot in self._counted]

    def squared_gradient_norms(self) -> torch.Tensor:
        """This rank's share of each whole parameter's, in the order of `Model.shapes`."""
        if not self._counted:
            return self._zeros
        return self._zeros.index_put((self._places,), squared_norms(self.gradients()))

    def multiply_gradients(self, factor: float) -> None:
        gradients = [slot.master.grad for slot in self.slots if slot.master.grad is not None]
        if gradients and factor != 1.0:
            torch._foreach_mul_(gradients, factor)

    def update(self, samples: int) -> None:
        """Apply the gradients of a batch of `samples`, and move the rate on."""
        self.megatron.step_with_ready_grads()
        self.scheduler.step(samples if self._counts_samples else 1)


def squared_norms(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Of flat fp32 tensors, in fp64, without a read from the device."""
    if tensors[0].is_cuda:
        return torch.stack(torch._foreach_norm(tensors)).double().square()
    # On a CPU, `norm` sums in one pass, and is off by a percent for the largest tensors.
    return torch.stack([_dot_in_parts(tensor) for tensor in tensors]).double()


def _dot_in_parts(tensor: torch.Tensor, size: int = 1 << 20) -> torch.Tensor:
    if len(tensor) <= size:
        return torch.dot(tensor, tensor)
    return torch.stack([torch.dot(part, part) for part in tensor.split(size)]).sum()


def _replicate(model: Model, recipe: Recipe, world: World) -> list[DistributedDataParallel]:
    config = DistributedDataParallelConfig(
        use_distributed_optimizer=True,
        grad_reduce_in_fp32=True,
        overlap_grad_reduce=recipe.parallel.overlap_grad_reduce and world.ranks.dp_size > 1,
    )
    return [
        # A later chunk's reduction hides behind the backward passes of the earlier ones.
        DistributedDataParallel(model.config, config, chunk, disable_bucketing=index > 0)
        for index, chunk in enumerate(model.chunks)
    ]


def _optimizer_config(recipe: Recipe, precision: Precision, dtype: torch.dtype) -> OptimizerConfig:
    settings = recipe.optimizer
    scaling = precision.model_dump(exclude={"dtype"}) if precision.dtype == "fp16" else {}
    return OptimizerConfig(
        lr=settings.lr,
        min_lr=settings.min_lr,
        weight_decay=settings.weight_decay,
        adam_beta1=settings.betas[0],
        adam_beta2=settings.betas[1],
        adam_eps=settings.eps,
        use_distributed_optimizer=True,
        params_dtype=dtype,
        bf16=precision.dtype == "bf16",
        fp16=precision.dtype == "fp16",
        **scaling,
    )


def _group_overrides(model: Model, recipe: Recipe) -> dict[ParamKey, dict[str, float]]:
    """Megatron's own matching sees a stage's local names, so we hand it finished sets."""
    settings = recipe.optimizer
    chosen: dict[str, ParameterGroup] = {}
    for index, group in reversed(list(enumerate(settings.groups))):
        try:
            chosen |= dict.fromkeys(matching(group.match, model.shapes, "parameter"), group)
        except InputError as error:
            raise RecipeError(f"optimizer.groups.{index}.match: {error}") from None
    members: dict[tuple[float, float], set[int]] = {}
    for shard in model.shards:
        lr_mult, decay = 1.0, settings.weight_decay if len(shard.shape) > 1 else 0.0
        if own := chosen.get(shard.name):
            lr_mult, decay = own.lr_mult, decay if own.weight_decay is None else own.weight_decay
        members.setdefault((lr_mult, decay), set()).add(id(shard.parameter))
    return {
        ParamKey(predicate=ParamPredicate(f"{lr_mult} {decay}", lambda p, ids=ids: id(p) in ids)): {
            "max_lr": settings.lr * lr_mult,
            "min_lr": settings.min_lr * lr_mult,
            "start_wd": decay,
            "end_wd": decay,
        }
        for (lr_mult, decay), ids in members.items()
    }


def _scheduler(optimizer: Any, recipe: Recipe, lengths: RateLengths) -> OptimizerParamScheduler:
    return OptimizerParamScheduler(
        optimizer,
        init_lr=0.0,
        max_lr=recipe.optimizer.lr,
        min_lr=recipe.optimizer.min_lr,
        lr_warmup_steps=lengths.warmup,
        lr_decay_steps=lengths.decay,
        lr_decay_style=recipe.scheduler.lr_decay_style,
        wsd_decay_steps=lengths.wsd_decay,
        lr_wsd_decay_style=recipe.scheduler.lr_wsd_decay_style,
        start_wd=recipe.optimizer.weight_decay,
        end_wd=recipe.optimizer.weight_decay,
        wd_incr_steps=lengths.decay,
        wd_incr_style="constant",
    )


def _slots(optimizer: Any, model: Model) -> list[Slot]:
    shards = {id(shard.parameter): shard for shard in model.shards}
    slots = []
    for part in optimizer.chained_optimizers:
        # Not `model_param_group_index_map`: on 0.16.1 it pairs the wrong tensors when dtypes mix.
        for parameters, masters in zip(
            part.model_fp32_groups + part.model_float16_groups,
            part.shard_fp32_groups + part.shard_fp32_from_float16_groups,
            strict=True,
        ):
            for parameter, master in zip(parameters, masters, strict=True):
                start = part._get_model_param_range_map(parameter)["param"].start
                slots.append(Slot(shards[id(parameter)], start, master))
    return slots
