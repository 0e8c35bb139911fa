"""Which rank of which job this process is."""

import os
from dataclasses import dataclass

from megatron_bridge.config.errors import InputError


@dataclass(frozen=True)
class Placement:
    """The default is a job of one rank."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    on_one_machine: bool = True
    rendezvous: str = "env://"
    """Where the ranks meet, as a `torch.distributed` URL."""

    @classmethod
    def from_environment(cls) -> "Placement":
        """What torchrun's variables say, or one rank without them."""
        if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
            return cls()
        try:
            rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
            local_rank = int(os.environ.get("LOCAL_RANK", rank))
        except ValueError as error:
            raise InputError(f"RANK, WORLD_SIZE and LOCAL_RANK must be numbers: {error}.") from None
        if world_size == 1:
            return cls(local_rank=local_rank)
        if "MASTER_ADDR" not in os.environ or "MASTER_PORT" not in os.environ:
            raise InputError(
                f"WORLD_SIZE is {world_size}, but MASTER_ADDR or MASTER_PORT is not set. "
                "Start the job with torchrun, or unset RANK and WORLD_SIZE."
            )
        on_one_machine = os.environ.get("LOCAL_WORLD_SIZE") == str(world_size)
        return cls(rank, world_size, local_rank, on_one_machine)
