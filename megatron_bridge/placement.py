"""Which rank of which job this process is."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from megatron_bridge.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Which rank of which job this process is. The default is a job of one rank."""

    rank: int = 0
    """Counted from 0."""
    world_size: int = 1
    """The number of ranks."""
    local_rank: int = 0
    """Among the ranks on its machine. It chooses among the GPUs that the rank sees."""
    on_one_machine: bool = False
    """Whether all ranks are known to share a machine, so that they may talk over loopback."""
    rendezvous: str = "env://"
    """Where the ranks meet, as a `torch.distributed` URL."""
    sees_only_its_device: bool = False
    """Whether to take the first visible GPU whatever `local_rank` is. A rank that sees only one
    takes it anyway."""

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size or self.local_rank < 0:
            raise InputError(
                f"a job of {self.world_size} ranks has no rank {self.rank} with the local rank "
                f"{self.local_rank}. Count both from 0."
            )

    @classmethod
    def from_environment(cls) -> "Placement":
        """What torchrun's variables say, or else srun's, or else one rank."""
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
    # Apart for jobs and steps that share a node, and below the ports that the system hands out.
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
    """Of SLURM's `gpu[07-09,12],login`: `gpu07`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]
