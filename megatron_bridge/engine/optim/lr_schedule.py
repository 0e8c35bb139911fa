"""Sets the learning rate and weight decay: their schedule, and the parameter groups."""

from collections.abc import Callable
from typing import Any

from megatron.core.optimizer.optimizer_config import ParamKey, ParamPredicate
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.optimizer_and_lr_schedule import ParameterGroup
from megatron_bridge.core.names import matching
from megatron_bridge.core.timeline import LRScheduleLengths
from megatron_bridge.engine.distributed.shards import Shard
from megatron_bridge.engine.model.model import Model
from megatron_bridge.errors import InputError, RecipeError


def group_overrides(
    model: Model, recipe: Recipe, shard_of: Callable[[Any], Shard]
) -> dict[ParamKey, dict[str, float]]:
    """Each group's learning rate and weight decay.

    Megatron's own matching sees a stage's local names, so it is given finished sets instead.
    """
    settings = recipe.optimizer
    chosen: dict[str, ParameterGroup] = {}
    for index, group in reversed(list(enumerate(settings.groups))):
        try:
            chosen |= dict.fromkeys(matching(group.match, model.shapes, "parameter"), group)
        except InputError as error:
            raise RecipeError(f"optimizer.groups.{index}.match: {error}") from None
    members: dict[tuple[float, float], set[Shard]] = {}
    for shard in model.shards:
        lr_mult = 1.0
        decay = settings.weight_decay if len(shard.shape) > 1 else 0.0
        if own := chosen.get(shard.name):
            lr_mult = own.lr_mult
            if own.weight_decay is not None:
                decay = own.weight_decay
        members.setdefault((lr_mult, decay), set()).add(shard)
    return {
        ParamKey(
            predicate=ParamPredicate(f"{lr_mult} {decay}", lambda p, of=shards: shard_of(p) in of)
        ): {
            "max_lr": settings.lr * lr_mult,
            "min_lr": settings.min_lr * lr_mult,
            "start_wd": decay,
            "end_wd": decay,
        }
        for (lr_mult, decay), shards in members.items()
    }


def build_scheduler(
    optimizer: Any, recipe: Recipe, lengths: LRScheduleLengths
) -> OptimizerParamScheduler:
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
