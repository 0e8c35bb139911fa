"""Chooses the kernels for a run: the same on all ranks and, on a GPU, only those that pass."""

import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.custom_model import CustomModelConfig
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.kernels import checks
from megatron_bridge.engine.kernels.checks import Case, Heads, available_attention_kernels, check
from megatron_bridge.engine.kernels.choice import Kernels
from megatron_bridge.engine.kernels.compiled import missing_compiler
from megatron_bridge.errors import InputError

_log = logging.getLogger(__name__)


class _Part(NamedTuple):
    kernels: list[Any]
    """Fastest first. The last is the plain one, which is taken on trust."""
    case: Callable[[Any], Case]


def select_kernels(recipe: Recipe, dtype: torch.dtype, world: World) -> Kernels:
    """A collective."""
    if recipe.kernels == "compiled" or recipe.compile:
        _need_compiler(
            "kernels=compiled" if recipe.kernels == "compiled" else "compile=true", world
        )
    chosen: dict[str, Any] = {}
    failures = []
    for name, part in _parts(recipe, dtype, world, chosen).items():
        *fast, chosen[name] = part.kernels
        for kernel in fast:
            failure = _failure(f"{kernel} {name}", part.case(kernel), dtype, world)
            if failure is None:
                chosen[name] = kernel
                break
            if kernel == recipe.kernels:
                raise InputError(f"kernels={kernel}: {failure}. Set kernels to auto or eager.")
            failures.append(failure)
    if failures and world.ranks.is_main:
        _log.warning(
            "these kernels failed their checks, so all ranks use slower ones:%s",
            "".join(f"\n  {failure}" for failure in failures),
        )
    return Kernels(**chosen)


def is_gpu(world: World) -> bool:
    return world.device.type == "cuda"


def _parts(
    recipe: Recipe, dtype: torch.dtype, world: World, chosen: dict[str, Any]
) -> dict[str, _Part]:
    """Those that the model has. A case may look at what was `chosen` for the parts before it."""
    model, parallel = recipe.model, recipe.parallel
    compiles = recipe.kernels == "compiled" or (recipe.kernels == "auto" and is_gpu(world))
    modes = ["compiled", "eager"] if compiles else ["eager"]
    is_grouped = model.query_groups < model.num_attention_heads
    heads = Heads(model.head_size, is_grouped, not model.is_encoder, parallel.cp > 1)
    at_hand = world.gather_objects(available_attention_kernels(heads, world.device, dtype))
    whole, packed = (
        [name for name in lists[0] if all(name in each for each in lists)]
        for lists in zip(*at_hand, strict=True)
    )
    parts = {
        "loss": _Part(modes, checks.loss_case),
        "weight_gradients": _Part(
            ["in_place", "autograd"], lambda _: checks.weight_gradient_case()
        ),
        "attention": _Part(whole, functools.partial(checks.attention_case, heads=heads)),
        "packed_attention": _Part(
            packed, functools.partial(checks.packed_attention_case, heads=heads)
        ),
    }
    if isinstance(model, CustomModelConfig):
        return parts
    parts["norm"] = _Part(modes, functools.partial(checks.norm_case, has_bias=model.is_like_gpt2))
    if model.family != "gpt":
        parts["rotation"] = _Part(modes, checks.rotation_case)
    if not model.is_like_gpt2:
        parts["swiglu"] = _Part(modes, checks.swiglu_case)
    if model.moe is not None:
        parts["experts"] = _Part(
            ["grouped", "sequential"], lambda _: checks.experts_case(chosen["swiglu"])
        )
    return parts


def _failure(name: str, case: Case, dtype: torch.dtype, world: World) -> str | None:
    """The first rank's that has one. What a CPU computes, the project's tests have seen."""
    if not is_gpu(world):
        return None
    results = world.gather_objects(check(name.replace("_", " "), case, world.device, dtype))
    failed = (
        f"{r.name} on rank {n}: {r.detail}" for n, r in enumerate(results) if r.status != "ok"
    )
    return next(failed, None)


def _need_compiler(setting: str, world: World) -> None:
    for rank, lack in enumerate(world.gather_objects(missing_compiler(world.device))):
        if lack:
            raise InputError(
                f"{setting}: on rank {rank}, {lack}. Install one, or remove the setting."
            )
