"""Every difference between the supported versions of Megatron-Core and torch.

Megatron-Core 0.16.1 is the last release for Python 3.11; 0.21 runs on 3.12 and later.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib import import_module
from importlib.metadata import version
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.transformer.moe import moe_utils

MEGATRON_VERSION = version("megatron-core")

# 0.16.1 reads this name without defining it when Transformer Engine is absent.
vars(moe_utils).setdefault("te_general_gemm", None)

_IS_OLDEST = MEGATRON_VERSION.startswith("0.16.")

FSDP_ADAPTER: Any = import_module(
    f"megatron.core.distributed.fsdp.mcore_{'fsdp_adapter' if _IS_OLDEST else 'adapter_v1'}"
)
"""The module that makes Megatron-FSDP's device mesh."""
# Without Transformer Engine, 0.16.1 passes this to `isinstance` though it is not a class.
if _IS_OLDEST and not isinstance(FSDP_ADAPTER.TELinear, type):
    FSDP_ADAPTER.TELinear = type("TELinear", (), {})

all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@contextmanager
def frozen_parameters_ignore_hooks(module: torch.nn.Module) -> Iterator[None]:
    """0.16.1's FSDP registers a gradient hook on every parameter, which fails on a frozen one."""
    name = "register_post_accumulate_grad_hook"
    on_a_dummy = getattr(torch.zeros((), requires_grad=True), name)
    with ExitStack() as undo:
        for parameter in module.parameters():
            if _IS_OLDEST and not parameter.requires_grad:
                undo.enter_context(patch.object(parameter, name, on_a_dummy))
        yield


def mesh_for_experts(module: torch.nn.Module, config: Any) -> AbstractContextManager[Any]:
    """0.21's FSDP knows experts by their name, but makes their mesh only if the config has some."""
    has_experts = any(".experts." in name for name, _ in module.named_parameters())
    if has_experts and config.num_moe_experts is None:
        return patch.object(config, "num_moe_experts", 1)
    return nullcontext()


def mend_lone_gradient_buffers(fsdp: Any) -> None:
    """For an expert with no replica, 0.16.1 sums the gradients in place, then adds them again."""
    if not _IS_OLDEST:
        return
    for group in fsdp.param_and_grad_buffer.parameter_groups:
        if group.main_grad_buffer is not None:
            group.main_grad_buffer.is_data_distributed = True


def fsdp_gradient_options(in_fp32: bool) -> dict[str, Any]:
    """The `DistributedDataParallelConfig` options that set the dtype of gradient reduction."""
    options: dict[str, Any] = {"grad_reduce_in_fp32": in_fp32}
    if in_fp32 and hasattr(DistributedDataParallelConfig, "megatron_fsdp_main_grads_dtype"):
        options["megatron_fsdp_main_grads_dtype"] = torch.float32
    return options


WAITS_BEFORE_FREEING_OUTPUTS = not _IS_OLDEST
"""With `overlap_p2p_comm`, 0.16.1 frees a pipeline's output while it is still being sent."""


def pipeline_options(interleaved: bool) -> dict[str, Any]:
    """The `TransformerConfig` options under which the pipeline is correct in every version."""
    # On 0.16.1, batched transfers between two interleaved stages get swapped: a wrong loss.
    return {"batch_p2p_comm": not interleaved, "batch_p2p_sync": False}
