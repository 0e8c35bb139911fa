"""What the ranks check together before they build anything. Each function is a collective."""

import socket
from contextlib import ExitStack

from megatron_bridge.checkpoint.run_folder import RunFolder
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.errors import InputError, full_disk_error
from megatron_bridge.planning.plan import Plan
from megatron_bridge.planning.size_checks import ram_problem
from megatron_bridge.seeds import derive_seed


def check_fits_in_ram(plan: Plan, world: World) -> None:
    if world.device.type == "cpu":
        ranks = world.ranks.world_size
        mine = ram_problem(plan.recipe, plan.hooks, plan.vocab_size, ranks, plan.optimizers)
        if problem := world.first(mine):
            raise InputError(problem)


def claim_folder(folder: RunFolder, world: World) -> None:
    """The main rank locks the folder, and all ranks check that they see it."""
    ownership, problem = folder.ownership, None
    with ExitStack() as shown:
        try:
            if world.ranks.is_main and (holder := folder.claim()):
                problem = (
                    f"{folder.path} is in use by {holder}. "
                    "Wait for that job to end, or choose another run_dir."
                )
            elif world.ranks.is_main:
                shown.enter_context(ownership.showing_checkpoints())
        except OSError as error:
            cannot_write = f"cannot write in {folder.path}: {error}. Mend that, and try again."
            problem = str(full_disk_error(error, folder.path) or cannot_write)
        problem, ownership.mark = world.from_main((problem, ownership.mark))
        if problem is None and (unshared := ownership.unshared_folder()):
            problem = (
                f"rank {world.ranks.rank} on {socket.gethostname()} does not see the same "
                f"{unshared} as rank 0. Put run_dir on a file system that all nodes share, and "
                "mount it in any container."
            )
        if problem := world.first(problem):
            raise InputError(problem)


def check_same_data(plan: Plan, world: World) -> None:
    """Each node may have its own copy of the data."""
    corpus = plan.corpus
    data = corpus.tokenizer.fingerprint, str(corpus.fingerprints)
    if (odd := _odd_rank(derive_seed(*data), world)) is not None:
        raise InputError(
            f"rank {odd} has other data or another tokenizer than rank 0. "
            "Give every node the same files, and build a Python dataset the same on every rank."
        )
    if (odd := _odd_rank(corpus.cache_digest, world)) is not None:
        raise InputError(
            f"the token cache of rank {odd} holds other tokens than rank 0's, for the same data. "
            "Install the same packages on both nodes and delete their caches, or share one "
            "data.cache_dir."
        )


def _odd_rank(value: object, world: World) -> int | None:
    return world.lowest_rank(value != world.from_main(value))
