"""This rank's device, its process groups, and our own few collectives."""

import os
import socket
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.process_groups_config import ProcessGroupCollection
from numpy.typing import NDArray
from torch._C._distributed_c10d import HashStore, PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from megatron_bridge.config.errors import InputError, RecipeError
from megatron_bridge.config.placement import Placement
from megatron_bridge.config.recipe import Recipe
from megatron_bridge.core.run import Ranks
from megatron_bridge.engine import compat
from megatron_bridge.engine.cpu import TensorsPassAsCuda, megatron_on_cpu
from megatron_bridge.engine.quiet import quiet_megatron

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """The collectives here involve every rank, and cost nothing when there is only one."""

    device: torch.device
    ranks: Ranks
    groups: ProcessGroupCollection
    _group: Any
    """Ours alone, so that a hook's stray collective cannot pair up with one of ours."""
    background_group: Any
    """On Gloo, for the thread that writes checkpoints."""

    def sum(self, values: torch.Tensor) -> list[float]:
        if self.ranks.world_size > 1:
            dist.all_reduce(values, group=self._group)
        return values.tolist()

    def gather_rows(self, row: Sequence[float]) -> NDArray[np.float64]:
        """Every rank's row. All rows have one length."""
        if self.ranks.world_size == 1:
            return np.array([row], dtype=np.float64)
        mine = torch.tensor(row, dtype=torch.float64, device=self.device)
        rows = mine.new_empty(self.ranks.world_size * len(row))
        compat.all_gather_single(rows, mine, group=self._group)
        return rows.view(self.ranks.world_size, -1).cpu().numpy()

    def gather_objects(self, value: T) -> list[T]:
        """Every rank's value. Slow: not for an ordinary step."""
        values = [value] * self.ranks.world_size
        if self.ranks.world_size > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def gather_for_hook(self, value: T) -> list[T]:
        """On the default group, like any collective of a hook's."""
        values = [value] * self.ranks.world_size
        if self.ranks.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def from_main(self, value: T) -> T:
        """The main rank's value. Slow, too."""
        box = [value]
        if self.ranks.world_size > 1:
            dist.broadcast_object_list(box, src=0, group=self._group)
        return box[0]

    def constructing(self) -> AbstractContextManager[Any]:
        """The context in which to construct Megatron's models and optimizers."""
        return TensorsPassAsCuda() if self.device.type == "cpu" else nullcontext()

    def private_randomness(self) -> AbstractContextManager[Any]:
        """A context that leaves the random generators as it found them."""
        return _fork_rng(self.device)

    def reseed(self, seed: int, *, tensor_parallel_stream: bool = False) -> None:
        """Seed the stream that tensor-parallel ranks share and, if asked, each rank's own."""
        torch.default_generator.manual_seed(seed)
        if tensor_parallel_stream:
            tensor_parallel.model_parallel_cuda_manual_seed(seed)
        elif self.device.type == "cuda":
            torch.cuda.manual_seed(seed)


def _fork_rng(device: torch.device) -> AbstractContextManager[Any]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda")


@contextmanager
def connect(recipe: Recipe, placement: Placement) -> Iterator[World]:
    """Join the other ranks. Leaving undoes it all, so a process can hold one run after another."""
    device, parallel = _choose_device(recipe, placement), recipe.parallel
    timeout = timedelta(minutes=parallel.distributed_timeout_minutes)
    with ExitStack() as stack:
        stack.enter_context(quiet_megatron())
        stack.callback(RotaryEmbedding.forward.cache_clear)  # it would keep a process group
        if device.type == "cuda":
            torch.cuda.set_device(device)
        else:
            stack.enter_context(megatron_on_cpu())
        stack.enter_context(_fork_rng(device))
        if recipe.deterministic:
            stack.enter_context(_deterministic_kernels())
        with _stay_on_loopback(placement):
            stack.enter_context(_default_group(device, placement, timeout))
            parallel_state.initialize_model_parallel(
                parallel.tp,
                parallel.pp,
                parallel.vpp if parallel.vpp > 1 else None,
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
        )
        world = World(device, ranks, groups, own_group, background_group)
        world.reseed(recipe.seed, tensor_parallel_stream=True)
        yield world


def _choose_device(recipe: Recipe, placement: Placement) -> torch.device:
    if recipe.device == "cpu" or (recipe.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "finds no GPU" if torch.version.cuda else "is a build without CUDA"
        raise RecipeError(f"device: cuda, but torch {torch.__version__} {cause}. Set device=cpu.")
    if placement.sees_only_its_device:
        return torch.device("cuda", 0)
    if placement.local_rank >= (count := torch.cuda.device_count()):
        raise RecipeError(
            f"device: each rank needs a GPU of its own, and this machine shows {count}. "
            f"Start at most {count} ranks on it, or set device=cpu."
        )
    return torch.device("cuda", placement.local_rank)


@contextmanager
def _deterministic_kernels() -> Iterator[None]:
    """cuBLAS and NCCL read their variables when first used, so these must come before that."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ.setdefault("NCCL_ALGO", "Ring")
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)


def _stay_on_loopback(placement: Placement) -> AbstractContextManager[Any]:
    """Gloo listens on the host's address, which a laptop may be unable to resolve or reach."""
    loopback = [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]
    if not placement.on_one_machine or not loopback or "GLOO_SOCKET_IFNAME" in os.environ:
        return nullcontext()
    return patch.dict(os.environ, GLOO_SOCKET_IFNAME=loopback[0])


@contextmanager
def _default_group(
    device: torch.device, placement: Placement, timeout: timedelta
) -> Iterator[None]:
    if dist.is_initialized():  # by the caller's script, which will also end it
        if (dist.get_rank(), dist.get_world_size()) != (placement.rank, placement.world_size):
            raise InputError(
                f"torch.distributed has {dist.get_world_size()} ranks, but RANK and WORLD_SIZE "
                "say otherwise. Set them, or give Trainer a `placement`."
            )
        try:
            yield
        except BaseException:
            if device.type == "cpu":  # ending NCCL's groups could wait for ranks that are gone
                parallel_state.destroy_model_parallel()
            raise
        parallel_state.destroy_model_parallel()
        return
    store: Store = HashStore()
    if placement.world_size > 1:
        shared = PrefixStore("megatron_bridge", _meet(placement, timeout))
        store = PrefixStore(_fresh_prefix(shared, placement, timeout), shared)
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
        if device.type == "cuda":  # an orderly end would wait for ranks that may be gone
            dist.distributed_c10d._abort_process_group()
        raise
    finally:
        # Some versions end their groups here, and complain of those that are aborted already.
        with nullcontext() if dist.is_initialized() else suppress(Exception):
            parallel_state.destroy_model_parallel()
        if dist.is_initialized():
            dist.destroy_process_group()


_stores: dict[Placement, Store] = {}


def _meet(placement: Placement, timeout: timedelta) -> Store:
    """Once a process: a store that closed between two runs could strand a slower rank."""
    if placement not in _stores:
        meeting = rendezvous(
            placement.rendezvous, placement.rank, placement.world_size, timeout=timeout
        )
        _stores[placement] = next(meeting)[0]
    return _stores[placement]


def _fresh_prefix(store: Store, placement: Placement, timeout: timedelta) -> str:
    """A name that all ranks know, though the store may hold the keys of earlier attempts.

    torchrun keeps its store over restarts, and its count of them differs between nodes. So each
    rank draws a ticket that no attempt has had, and the main rank answers that very ticket.
    """
    if placement.rank > 0:
        ticket = store.add(f"ticket/{placement.rank}", 1)
        prefix = store.get(f"answer/{placement.rank}/{ticket}").decode()
        store.set(f"{prefix}/heard/{placement.rank}", "")
        return prefix
    prefix, waiting = uuid.uuid4().hex, list(range(1, placement.world_size))
    deadline = time.monotonic() + timeout.total_seconds()
    while waiting := [rank for rank in waiting if not store.check([f"{prefix}/heard/{rank}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"ranks {waiting} have not joined in {timeout}")
        for rank in waiting:
            store.set(f"answer/{rank}/{store.add(f'ticket/{rank}', 0)}", prefix)
        time.sleep(0.01)
    return prefix
