"""Every difference between the supported versions of Megatron-Core and torch.

Megatron-Core 0.16.1 is the last release for Python 3.11; 0.21 runs on 3.12 and later.
"""

from importlib.metadata import version
from typing import Any

import torch.distributed as dist
from megatron.core.transformer.moe import moe_utils

MEGATRON_VERSION = version("megatron-core")

# 0.16.1 reads this name without defining it when Transformer Engine is absent.
vars(moe_utils).setdefault("te_general_gemm", None)

all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def pipeline_options(interleaved: bool) -> dict[str, Any]:
    """The settings of `TransformerConfig` under which every version's pipeline is right."""
    return {
        # On 0.16.1, batched transfers between two interleaved stages cross over: a wrong loss.
        "batch_p2p_comm": not interleaved,
        "batch_p2p_sync": False,
        # On 0.16.1 these two together free an output that Gloo is still sending.
        "overlap_p2p_comm": False,
        "deallocate_pipeline_outputs": False,
    }
