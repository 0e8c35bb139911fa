"""This process's rank and world size, from the environment of torchrun or SLURM's srun."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from megatron_bridge.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Placement:
    """This process's place in a distributed job. The default is a job of one rank."""

    rank: int = 0
    """The global rank, counted from 0."""
    world_size: int = 1
    """The number of ranks."""
    local_rank: int = 0
    """The rank within its node. It selects one of the visible GPUs."""
    on_one_machine: bool = False
    """Whether all ranks are known to be on one node, so that they can connect over loopback."""
    rendezvous: str = "env://"
    """The rendezvous URL: `torch.distributed`'s `init_method`."""
    sees_only_its_device: bool = False
    """Use the first visible GPU regardless of `local_rank`, as a rank that sees only one does."""

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size or self.local_rank < 0:
            raise InputError(
                f"a job of {self.world_size} ranks has no rank {self.rank} with the local rank "
                f"{self.local_rank}. Count both from 0."
            )

    @classmethod
    def from_environment(cls) -> "Placement":
        """Read torchrun's environment variables, or else srun's. Without either, one rank."""
        try:
            if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
                return _from_torchrun(os.environ)
            # Not SLURM_NTASKS, which a batch script has too, though it is a single process.
            if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
                return _from_srun(os.environ)
        except (KeyError, ValueError) as error:
            raise InputError(f"the launcher's variables are incomplete or wrong: {error}") from None
        return cls()


def _from_torchrun(variables: Mapping[str, str]) -> Placement:
    rank, world_size = int(variables["RANK"]), int(variables["WORLD_SIZE"])
    local_rank = int(variables.get("LOCAL_RANK", rank))
    if world_size == 1:
        return Placement(local_rank=local_rank)
    if "MASTER_ADDR" not in variables or "MASTER_PORT" not in variables:
        raise InputError(
            f"WORLD_SIZE is {world_size}, but MASTER_ADDR or MASTER_PORT is not set. "
            "Start the job with torchrun, or unset RANK and WORLD_SIZE."
        )
    on_one_machine = variables.get("LOCAL_WORLD_SIZE") == str(world_size)
    return Placement(
        rank=rank, world_size=world_size, local_rank=local_rank, on_one_machine=on_one_machine
    )


def _from_srun(variables: Mapping[str, str]) -> Placement:
    on_one_machine = variables["SLURM_STEP_NUM_NODES"] == "1"
    first_node = "127.0.0.1" if on_one_machine else first_host(variables["SLURM_STEP_NODELIST"])
    # The port differs between jobs and steps that share a node, and is below the ephemeral range.
    port = 20000 + (int(variables["SLURM_JOB_ID"]) * 16 + int(variables["SLURM_STEP_ID"])) % 12000
    address = f"{variables.get('MASTER_ADDR', first_node)}:{variables.get('MASTER_PORT', port)}"
    return Placement(
        rank=int(variables["SLURM_PROCID"]),
        world_size=int(variables["SLURM_STEP_NUM_TASKS"]),
        local_rank=int(variables["SLURM_LOCALID"]),
        on_one_machine=on_one_machine,
        rendezvous=f"tcp://{address}",
    )


def first_host(node_list: str) -> str:
    """The first host of a SLURM node list: `gpu07` for `gpu[07-09,12],login`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]
