"""Starts torch.distributed: the rendezvous, the check of devices, and the process groups."""

import json
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from datetime import timedelta

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.process_groups_config import ProcessGroupCollection
from torch._C._distributed_c10d import HashStore, PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.core.run import Ranks
from megatron_bridge.cuda_connections import set_cuda_connections
from megatron_bridge.engine.compat.cpu import megatron_on_cpu
from megatron_bridge.engine.compat.cpu_tuning import freed_memory_kept, without_preemption_on_waking
from megatron_bridge.engine.compat.quiet import quiet_megatron
from megatron_bridge.engine.distributed.devices import DeviceClaim, claim_device, device_problem
from megatron_bridge.engine.distributed.network import (
    choose_interface,
    gloo_on,
    interface_problem,
    outward_address,
)
from megatron_bridge.engine.distributed.world import World, fork_rng
from megatron_bridge.errors import InputError, RecipeError
from megatron_bridge.placement import Placement


@contextmanager
def connect(recipe: Recipe, placement: Placement) -> Iterator[World]:
    """Join the other ranks. Exiting undoes everything, so a process can do several runs in turn."""
    parallel = recipe.parallel
    timeout = timedelta(minutes=parallel.distributed_timeout_minutes)
    set_cuda_connections(parallel, recipe.device, is_main=placement.rank == 0)
    claim = claim_device(recipe.device, placement)
    # A caller's script may have made the default group, and will then also destroy it.
    store = None if dist.is_initialized() else _fresh_store(placement, timeout)
    peer = _check_claims(store, placement, claim)
    device = torch.device(claim.device)
    with ExitStack() as stack:
        stack.enter_context(quiet_megatron())
        stack.callback(RotaryEmbedding.forward.cache_clear)  # it would keep a process group
        if device.type == "cpu":
            stack.enter_context(megatron_on_cpu())
            stack.enter_context(freed_memory_kept())
            if placement.world_size > 1:
                stack.enter_context(without_preemption_on_waking())
        stack.enter_context(fork_rng(device))
        if recipe.deterministic:
            stack.enter_context(_deterministic_kernels())
        with gloo_on(choose_interface(placement, peer)):
            stack.enter_context(_default_group(store, device, placement, timeout))
            parallel_state.initialize_model_parallel(
                parallel.tp,
                parallel.pp,
                parallel.vpp if parallel.vpp > 1 else None,
                context_parallel_size=parallel.cp,
                expert_model_parallel_size=parallel.ep,
                distributed_timeout_minutes=parallel.distributed_timeout_minutes,
                create_gloo_process_groups=False,
            )
            own_group = dist.new_group(timeout=timeout) if placement.world_size > 1 else None
            background_group = dist.new_group(timeout=timeout, backend="gloo")
        groups = ProcessGroupCollection.use_mpu_process_groups()
        ranks = Ranks(
            rank=placement.rank,
            world_size=placement.world_size,
            local_rank=placement.local_rank,
            dp_rank=groups.dp.rank(),
            dp_size=groups.dp.size(),
            tp_rank=groups.tp.rank(),
            tp_size=parallel.tp,
            pp_rank=groups.pp.rank(),
            pp_size=parallel.pp,
            vpp_size=parallel.vpp,
            cp_rank=groups.cp.rank(),
            cp_size=parallel.cp,
            ep_rank=groups.ep.rank(),
            ep_size=parallel.ep,
        )
        world = World(device, ranks, groups, own_group, background_group)
        world.reseed(recipe.seed, tensor_parallel_stream=True)
        yield world


@contextmanager
def _deterministic_kernels() -> Iterator[None]:
    """Must be entered before cuBLAS and NCCL are first used, when they read their variables."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ.setdefault("NCCL_ALGO", "Ring")
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)


@contextmanager
def _default_group(
    store: Store | None, device: torch.device, placement: Placement, timeout: timedelta
) -> Iterator[None]:
    if store is None:  # the caller has made it
        if (dist.get_rank(), dist.get_world_size()) != (placement.rank, placement.world_size):
            raise InputError(
                f"torch.distributed has {dist.get_world_size()} ranks, but RANK and WORLD_SIZE "
                "say otherwise. Set them, or give Trainer a `placement`."
            )
        try:
            yield
        except BaseException:
            if device.type == "cpu":  # destroying NCCL's groups could wait for ranks that are gone
                parallel_state.destroy_model_parallel()
            raise
        parallel_state.destroy_model_parallel()
        return
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=store,
        rank=placement.rank,
        world_size=placement.world_size,
        timeout=timeout,
    )
    try:
        yield
    except BaseException:
        if device.type == "cuda":  # a clean shutdown would wait for ranks that may be gone
            dist.distributed_c10d._abort_process_group()
        raise
    finally:
        # Some versions destroy their groups here, and raise for groups that were aborted.
        with nullcontext() if dist.is_initialized() else suppress(Exception):
            parallel_state.destroy_model_parallel()
        if dist.is_initialized():
            dist.destroy_process_group()


_stores: dict[Placement, Store] = {}


def _fresh_store(placement: Placement, timeout: timedelta) -> Store:
    if placement.world_size == 1:
        return HashStore()
    shared = PrefixStore("megatron_bridge", _rendezvous_store(placement, timeout))
    return PrefixStore(_fresh_prefix(shared, placement, timeout), shared)


def _rendezvous_store(placement: Placement, timeout: timedelta) -> Store:
    """One store per process: closing it between two runs could strand a slower rank."""
    if placement not in _stores:
        meeting = rendezvous(
            placement.rendezvous, placement.rank, placement.world_size, timeout=timeout
        )
        _stores[placement] = next(meeting)[0]
    return _stores[placement]


def _fresh_prefix(store: Store, placement: Placement, timeout: timedelta) -> str:
    """Agree on a new key prefix, since the store may hold the keys of earlier attempts.

    torchrun keeps its store across restarts, and its restart count differs between nodes. So each
    rank draws a ticket that no earlier attempt had, and rank 0 answers that ticket with the prefix.
    """
    if placement.rank > 0:
        ticket = store.add(f"ticket/{placement.rank}", 1)
        prefix = store.get(f"answer/{placement.rank}/{ticket}").decode()
        store.set(f"{prefix}/heard/{placement.rank}", "")
        return prefix
    prefix = uuid.uuid4().hex
    waiting = list(range(1, placement.world_size))
    deadline = time.monotonic() + timeout.total_seconds()
    while waiting := [rank for rank in waiting if not store.check([f"{prefix}/heard/{rank}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"ranks {waiting} have not joined in {timeout}")
        for rank in waiting:
            store.set(f"answer/{rank}/{store.add(f'ticket/{rank}', 0)}", prefix)
        time.sleep(0.01)
    return prefix


def _check_claims(store: Store | None, placement: Placement, claim: DeviceClaim) -> str | None:
    """Raise any rank's device or network problem on all ranks. Return the first outward address.

    This precedes the process groups: ranks with different backends would hang until the timeout.
    Without a store, a rank checks only itself.
    """
    claim = replace(claim, problem=claim.problem or interface_problem())
    problem, peer = claim.problem, None
    if store is not None and placement.world_size > 1:
        problem, peer = _exchange_claims(store, placement, claim)
    if problem is not None:
        raise RecipeError(problem)
    return peer


def _exchange_claims(
    store: Store, placement: Placement, claim: DeviceClaim
) -> tuple[str | None, str | None]:
    ranks = range(placement.world_size)
    store.set(f"claim/{placement.rank}", json.dumps([asdict(claim), outward_address(placement)]))
    if placement.rank == 0:  # one reader, so that the store's load is linear in the ranks
        answers = [json.loads(store.get(f"claim/{rank}")) for rank in ranks]
        problem = device_problem([DeviceClaim(**fields) for fields, _ in answers])
        peer = next((address for _, address in answers if address), None)
        store.set("verdict", json.dumps([problem, peer]))
    problem, peer = json.loads(store.get("verdict"))
    if problem is not None:  # rank 0 may host the store, so it waits until all have read this
        store.set(f"told/{placement.rank}", "")
        if placement.rank == 0:
            store.wait([f"told/{rank}" for rank in ranks])
    return problem, peer
