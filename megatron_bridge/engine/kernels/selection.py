"""Chooses a run's kernels: the same on all ranks and, on a GPU, only those that pass a check."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.kernels import checks
from megatron_bridge.engine.kernels.blockwise import Scores
from megatron_bridge.engine.kernels.checks import Case, Heads, available_attention_kernels, check
from megatron_bridge.engine.kernels.choice import Kernels
from megatron_bridge.engine.kernels.compiled import missing_compiler
from megatron_bridge.errors import InputError

_log = logging.getLogger(__name__)


class _Part(NamedTuple):
    kernels: list[Any]
    """Fastest first. The last is the fallback, which is not checked."""
    case: Callable[[Any], Case]


def select_kernels(recipe: Recipe, dtype: torch.dtype, world: World) -> Kernels:
    """For each part of the model, the fastest kernel that works on every rank. A collective."""
    if recipe.kernels == "compiled":
        _need_compiler("kernels=compiled", world)
    elif recipe.compile:
        _need_compiler("compile=true", world)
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
    """The parts that the model has. A case may read what was `chosen` for the parts before it."""
    model, parallel = recipe.model, recipe.parallel
    compiles = recipe.kernels == "compiled" or (recipe.kernels == "auto" and is_gpu(world))
    modes = ["compiled", "eager"] if compiles else ["eager"]
    is_grouped = model.query_groups < model.num_attention_heads
    latent, causal = model.multi_latent_attention, not model.is_encoder
    size = max(model.head_size, latent.v_head_dim if latent else 0)
    # A window and a cap that are small enough to show in the checks' inputs.
    has_window = causal and model.seq_length > (model.sliding_window or model.seq_length)
    window, softcap = 50 if has_window else None, 2.0 if model.attn_logit_softcapping else None
    scores = Scores(model.attention_scale, window, softcap)
    heads = Heads(size, is_grouped, causal, parallel.cp > 1, scores)
    unmasked = heads._replace(scores=Scores(scores.scale))  # windows never reach these kernels
    available = world.gather_objects(available_attention_kernels(heads, world.device, dtype))
    whole, packed = (
        [name for name in lists[0] if all(name in each for each in lists)]
        for lists in zip(*available, strict=True)
    )
    parts = {
        "loss": _Part(modes, checks.loss_case),
        "weight_gradients": _Part(
            ["in_place", "autograd"], lambda _: checks.weight_gradient_case()
        ),
        "attention": _Part(whole, lambda name: checks.attention_case(name, unmasked)),
        "packed_attention": _Part(packed, lambda name: checks.packed_attention_case(name, heads)),
    }
    if not model.is_built_in:
        return parts
    has_bias = model.traits.normalization == "LayerNorm"
    parts["norm"] = _Part(modes, lambda mode: checks.norm_case(mode, has_bias))
    if model.has_rope:
        parts["rotation"] = _Part(modes, checks.rotation_case)
    if model.has_swiglu:
        parts["swiglu"] = _Part(modes, checks.swiglu_case)
    if model.moe is not None:
        ways = ["grouped", "sequential"]
        parts["experts"] = _Part(ways, lambda _: checks.experts_case(chosen["swiglu"]))
    return parts


def _failure(name: str, case: Case, dtype: torch.dtype, world: World) -> str | None:
    """The first failure on any rank. CPU kernels are not checked: the test suite covers them."""
    if not is_gpu(world):
        return None
    results = world.gather_objects(check(name.replace("_", " "), case, world.device, dtype))
    for rank, result in enumerate(results):
        if result.status != "ok":
            return f"{result.name} on rank {rank}: {result.detail}"
    return None


def _need_compiler(setting: str, world: World) -> None:
    for rank, lack in enumerate(world.gather_objects(missing_compiler(world.device))):
        if lack:
            raise InputError(
                f"{setting}: on rank {rank}, {lack}. Install one, or remove the setting."
            )
