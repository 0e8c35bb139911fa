"""What the ranks check together before they build anything. Each function is a collective."""

import socket
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from megatron_bridge.checkpoint import listing
from megatron_bridge.checkpoint.remote.run_folder import RemoteRunFolder
from megatron_bridge.checkpoint.run_folder import RunFolder
from megatron_bridge.config.recipe import home_of
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.errors import InputError, full_disk_error, sendable
from megatron_bridge.launchers import launcher_id
from megatron_bridge.planning.from_checkpoint.resume_checks import check_resume_or_start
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
    if isinstance(folder, RemoteRunFolder):
        _claim_remote_run(folder, world)
    else:
        _claim_shared_folder(folder, world)


def _claim_shared_folder(folder: RunFolder, world: World) -> None:
    """The main rank locks the folder, and all ranks check that they see it."""
    ownership, problem = folder.ownership, None
    with ExitStack() as shown:
        try:
            if world.ranks.is_main and (holder := folder.claim()):
                problem = _in_use(folder, holder)
            elif world.ranks.is_main:
                shown.enter_context(ownership.showing_checkpoints())
        except OSError as error:
            problem = _cannot_write(folder, error)
        problem, ownership.mark = world.from_main((problem, ownership.mark))
        if problem is None and (unshared := ownership.unshared_folder()):
            problem = (
                f"rank {world.ranks.rank} on {socket.gethostname()} does not see the same "
                f"{unshared} as rank 0. Put run_dir on a file system that all nodes share, and "
                "mount it in any container. Or set remote_dir, to keep the run in an object store."
            )
        if problem := world.first(problem):
            raise InputError(problem)


def _claim_remote_run(folder: RemoteRunFolder, world: World) -> None:
    """The main rank takes the run over, and all ranks check that they reach the same store."""

    def attempt(work: Callable[[], str | None]) -> None:
        problem: InputError | None = None
        try:
            problem = InputError(text) if (text := work()) else None
        except InputError as error:
            problem = sendable(error)
        except OSError as error:
            problem = InputError(_cannot_write(folder, error))
        if problem := world.first(problem):
            raise problem

    def claim() -> str | None:
        if world.ranks.is_main:
            if holder := folder.claim():
                return _in_use(folder, holder)
            folder.take_over(launchers)
        return None

    def join() -> str | None:
        if world.ranks.is_main or folder.join(entry):
            return None
        return (
            f"rank {world.ranks.rank} on {socket.gethostname()} does not see the same "
            f"{folder.home} as rank 0. Give every node the same endpoint and credentials."
        )

    launchers = world.union(filter(None, [launcher_id()]))
    attempt(claim)
    entry: Any = world.from_main(folder.ownership.entry if world.ranks.is_main else None)
    attempt(join)


def _in_use(folder: RunFolder, holder: str) -> str:
    return (
        f"{folder.path} is in use by {holder}. Wait for that job to end, or choose another run_dir."
    )


def _cannot_write(folder: RunFolder, error: OSError) -> str:
    cannot_write = f"cannot write in {folder.path}: {error}. Mend that, and try again."
    return str(full_disk_error(error, folder.path) or cannot_write)


def check_newest_checkpoint(plan: Plan, world: World) -> None:
    """Once the run is ours: the job before may have saved since the plan was checked."""
    problem = None
    try:
        if world.ranks.is_main and listing.committed(home_of(plan.recipe)):
            check_resume_or_start(plan.recipe, plan.corpus, plan.optimizers)
    except InputError as error:
        problem = sendable(error)
    if problem := world.from_main(problem):
        raise problem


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
