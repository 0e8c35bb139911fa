"""Chooses a rank's device, and checks that the ranks' choices fit together."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from megatron_bridge.errors import first_line, some_of
from megatron_bridge.placement import Placement


@dataclass(frozen=True)
class DeviceClaim:
    """What a rank tells the others before any process group exists."""

    node: str
    device: str = "cpu"
    gpu: str | None = None
    """Identifies the GPU as NCCL does, which refuses two ranks on the same GPU."""
    problem: str | None = None


def claim_device(wanted: str, placement: Placement) -> DeviceClaim:
    """Set the current GPU. A problem is returned, not raised, so that all ranks can be told."""
    node = socket.gethostname()
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return DeviceClaim(node)
    if not torch.cuda.is_available():
        cause = "finds no GPU" if torch.version.cuda else "is a build without CUDA"
        problem = f"device: cuda, but torch {torch.__version__} {cause} on {node}. Set device=cpu."
        return DeviceClaim(node, problem=problem)
    # A launcher may show a rank all of the node's GPUs, or only its own.
    count = torch.cuda.device_count()
    index = 0 if placement.sees_only_its_device else placement.local_rank % count
    try:
        torch.cuda.set_device(index)
        uuid = torch.cuda.get_device_properties(index).uuid
    except RuntimeError as error:
        problem = (
            f"device: GPU {index} of {node} does not start ({first_line(error)}). "
            "Check its driver with nvidia-smi, or leave that node out."
        )
        return DeviceClaim(node, problem=problem)
    # NCCL treats ranks with different NCCL_HOSTIDs as separate nodes, which may share a GPU.
    return DeviceClaim(node, f"cuda:{index}", f"{os.environ.get('NCCL_HOSTID', node)}/{uuid}")


def device_problem(claims: Sequence[DeviceClaim]) -> str | None:
    """The first problem with the claims of all ranks, which are given in rank order."""
    for claim in claims:
        if claim.problem is not None:
            return claim.problem
    on_cpu = [claim.node for claim in claims if claim.gpu is None]
    if 0 < len(on_cpu) < len(claims):
        nodes = some_of(dict.fromkeys(on_cpu), limit=8)
        return (
            f"device: torch finds no GPU on {nodes}, though other ranks have one. "
            "Check the driver there with nvidia-smi, or leave such nodes out."
        )
    rank_of_gpu: dict[str, int] = {}
    for rank, claim in enumerate(claims):
        first = rank if claim.gpu is None else rank_of_gpu.setdefault(claim.gpu, rank)
        if first != rank:
            return (
                f"device: each rank needs a GPU of its own, and ranks {first} and {rank} have the "
                f"same one on {claim.node}. Start fewer ranks there, show them more GPUs, or set "
                "device=cpu."
            )
    return None
