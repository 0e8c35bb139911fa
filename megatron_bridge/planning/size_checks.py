"""The limits that need more than one section of a recipe, and the limit of this machine."""

import resource
from collections.abc import Iterator, Mapping
from typing import Any

from megatron_bridge import limits
from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.custom_model import CustomModelConfig
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.optimizer_plan import OptimizerPlan
from megatron_bridge.hooks import LoRA, MixedPrecision
from megatron_bridge.planning.memory import MemoryEstimate

_HOOK_LIMITS = (
    (LoRA, "rank", limits.LORA_RANK),
    (MixedPrecision, "fp8_amax_history_len", limits.AMAX_HISTORY),
)


def check_entries(sections: Mapping[str, Any]) -> None:
    """Call it before building the hooks and loss terms. A section may be missing."""
    limits.ENTRIES.check(len(sections.get("hooks", ())), "hooks")
    if "loss" in sections:
        limits.ENTRIES.check(len(sections["loss"].terms), "loss.terms")


def hook_size_problems(hooks: Mapping[str, Hook]) -> Iterator[str]:
    for name, hook in hooks.items():
        for kind, option, limit in _HOOK_LIMITS:
            if isinstance(hook, kind) and getattr(hook, option) > limit.most:
                yield limit.problem(f"hooks.{name}.{option}")


def ram_problem(
    recipe: Recipe,
    hooks: Mapping[str, Hook],
    vocab_size: int,
    world_size: int,
    optimizers: OptimizerPlan | None = None,
) -> str | None:
    """For a CPU run: a message if one rank plainly needs more memory than this machine has.

    A GPU refuses such an allocation at once. Linux grants it, fills the RAM and the swap, and
    then kills some process without a message.
    """
    if isinstance(recipe.model, CustomModelConfig):
        return None
    is_half = any(isinstance(h, MixedPrecision) and h.dtype != "fp32" for h in hooks.values())
    dp = world_size // recipe.parallel.replica_size
    on_cpu = recipe.model_copy(update={"device": "cpu"})
    estimate = MemoryEstimate(on_cpu, vocab_size, dp, is_half, averages=0, optimizers=optimizers)
    memory = estimate.of_stage(estimate.fullest_stage())
    # A frozen layer has no optimizer state, and need not keep its activations.
    may_freeze = any(hasattr(hook, "on_model_built") for hook in hooks.values())
    needed, available = memory.weights if may_freeze else memory.total, _usable_memory()
    if needed <= 2 * available:  # a margin far beyond the estimate's error
        return None
    return (
        f"model: a rank needs about {needed / 2**30:,.1f} GiB, and this machine allows it "
        f"{available / 2**30:,.1f} GiB. Lower the model's sizes, model.seq_length or "
        "train.micro_batch_size, or split the model over more machines. "
        "`megatron-hooks check` shows what takes the memory."
    )


def _usable_memory() -> int:
    import psutil

    total: int = psutil.virtual_memory().total + psutil.swap_memory().total
    cap = resource.getrlimit(resource.RLIMIT_AS)[0]
    return total if cap == resource.RLIM_INFINITY else min(total, cap)
