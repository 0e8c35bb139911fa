"""Translates a `Precision` into Megatron's options, and checks that the machine supports it."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import torch

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.parallel import ParallelConfig
from megatron_bridge.core.precision import LossScaling, Precision, precision_problems
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.low_precision.torch_backend import why_unavailable
from megatron_bridge.errors import RecipeError, install_command

_RECIPES = {"delayed": "delayed", "current": "tensorwise", "block": "blockwise", "mx": "mxfp8"}
# The minimum compute capability, and Transformer Engine's test, which also checks CUDA's version.
_REQUIREMENTS = {
    "delayed": ((8, 9), "is_fp8_available"),
    "current": ((8, 9), "is_fp8_available"),
    "block": ((9, 0), "is_fp8_block_scaling_available"),
    "mx": ((10, 0), "is_mxfp8_available"),
    "nvfp4": ((10, 0), "is_nvfp4_available"),
}


def transformer_options(precision: Precision, parallel: ParallelConfig) -> dict[str, Any]:
    """Options for `TransformerConfig`. It takes one format, which other layers override."""
    if not precision.uses_transformer_engine:
        return {"transformer_impl": "local"}
    options: dict[str, Any] = {"transformer_impl": "transformer_engine"}
    if parallel.shard == "parameters":  # or each rank would keep every layer's quantised weight
        options["disable_parameter_transpose_cache"] = True
    if find_spec("fused_weight_gradient_mlp_cuda"):  # Apex's, without which Megatron refuses it
        options["gradient_accumulation_fusion"] = True
    if precision.fp8:
        same = {"fp8", "fp8_margin", "fp8_amax_history_len", "fp8_amax_compute_algo"}
        options |= precision.model_dump(include=same)
        options["fp8_recipe"] = _RECIPES[precision.fp8_recipe]
    elif precision.fp4:
        options |= {"fp4": "e2m1", "fp4_recipe": precision.fp4}
    return options


def optimizer_options(precision: Precision) -> dict[str, Any]:
    """Options for `OptimizerConfig`."""
    scaling = set(LossScaling.model_fields) if precision.dtype == "fp16" else set()
    options = precision.model_dump(include=scaling)
    if precision.quantized_params:
        options["fp8_recipe"] = _RECIPES[precision.fp8_recipe]
    return options


def check(precision: Precision, recipe: Recipe, world: World) -> None:
    """Refuse, on all ranks, what the recipe or any rank's machine cannot do. A collective."""
    if problems := list(precision_problems(precision, recipe)):
        raise RecipeError(*problems)
    if precision.backend == "torch":
        for rank, reason in enumerate(world.gather_objects(why_unavailable(world.device))):
            if reason:
                raise RecipeError(
                    f"FP8 by torch cannot run on rank {rank}: {reason}. To study fp8 there, set "
                    "hooks.mixed_precision.backend=emulated."
                )
    if not precision.uses_transformer_engine:
        return
    is_cuda = world.device.type == "cuda"
    capability = torch.cuda.get_device_capability(world.device) if is_cuda else None
    mine = list(missing_requirements(precision, capability)) or list(_package_problems(precision))
    if missing := dict.fromkeys(each for rank in world.gather_objects(mine) for each in rank):
        raise RecipeError(
            f"Transformer Engine cannot run here: {'; '.join(missing)}. For fp8 without it, set "
            "hooks.mixed_precision.backend=torch. To study any format, set "
            "hooks.mixed_precision.backend=emulated."
        )


def missing_requirements(precision: Precision, capability: tuple[int, int] | None) -> Iterator[str]:
    """Why Transformer Engine cannot run. `capability` is the GPU's, or None without a GPU."""
    if find_spec("transformer_engine") is None:
        yield f"the package is missing (run: {install_command('transformer-engine')})"
    if capability is None:
        yield "the run has no GPU"
        return
    for scheme in _schemes(precision):
        if capability < (least := _REQUIREMENTS[scheme][0]):
            yield (
                f"{scheme} scaling needs compute capability {least[0]}.{least[1]}, and the GPU "
                f"has {capability[0]}.{capability[1]}"
            )


def _package_problems(precision: Precision) -> Iterator[str]:
    try:
        import transformer_engine.pytorch as te

        tests = [getattr(te, _REQUIREMENTS[scheme][1]) for scheme in _schemes(precision)]
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        yield f"the package is too old or does not load ({error})"
        return
    for is_available, reason in (test(return_reason=True) for test in tests):
        if not is_available:
            yield reason.rstrip(".")


def _schemes(precision: Precision) -> list[str]:
    schemes: list[str] = [precision.fp8_recipe] if precision.fp8 else []
    return [*schemes, "nvfp4"] if precision.fp4 else schemes
