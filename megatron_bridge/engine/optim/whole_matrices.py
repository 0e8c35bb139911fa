"""Brings whole matrices from the ranks' slices to their owners and back, a bucket at a time."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from megatron_bridge.config.sections.moe import EXPERT
from megatron_bridge.core.matrices import BUCKET_ELEMENTS, Matrix
from megatron_bridge.engine.distributed.owners import choose_owners, fill_buckets
from megatron_bridge.engine.distributed.spans import Span
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.optim.ddp import OptimizerSlice

Values = Callable[[OptimizerSlice], Tensor]
"""Picks a flat tensor of a slice: its master weights or their gradient."""
Views = dict[int, list[Tensor]]
"""By the rank at the other end. Both ends list views of the same shapes, in the same order."""


@dataclass(frozen=True)
class _HeldBox:
    """A box of a matrix, in one of this rank's slices."""

    slot: OptimizerSlice
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_source: bool
    """Whether the owner reads it from here, and not from another rank's copy."""

    def view(self, flat: Tensor) -> Tensor:
        return flat.detach().as_strided(
            self.shape, self.strides, flat.storage_offset() + self.start
        )


@dataclass(frozen=True)
class _OwnedBox:
    """A box that some rank holds, in a matrix that this rank owns."""

    matrix: Matrix
    index: tuple[slice, ...]
    is_source: bool


@dataclass
class _Round:
    """The n-th bucket of every owner, as this rank takes part in it."""

    bucket: list[Matrix]
    held: dict[int, list[_HeldBox]] = field(default_factory=lambda: defaultdict(list))
    owned: dict[int, list[_OwnedBox]] = field(default_factory=lambda: defaultdict(list))
    gathers: int = 0
    """The all-to-alls that bring a tensor of each matrix to its owner."""
    scatters: int = 0


class WholeMatrices:
    """Creating one and `apply` are collectives. A rank knows only its own boxes and matrices."""

    def __init__(
        self,
        world: World,
        state_bytes: Mapping[Matrix, int],
        slots: Sequence[OptimizerSlice],
        is_replicated: bool,
        is_one_bucket: bool = False,
    ) -> None:
        """`state_bytes` has all the matrices, in the same order on all ranks."""
        self._world, self._matrices = world, list(state_bytes)
        by_name = {slot.shard.name: slot for slot in slots}
        mine = {m: by_name[m.parameter] for m in self._matrices if m.parameter in by_name}
        groups = world.groups
        places = np.array([world.ranks.pp_rank, groups.dp_cp.rank(), groups.expt_dp.rank()])
        stages, replicas, expert_replicas = world.gather_rows(places).T.tolist()
        owners = choose_owners(self._holders(mine), state_bytes, stages)
        buckets = fill_buckets(owners, math.inf if is_one_bucket else BUCKET_ELEMENTS)
        turns = {m: n for each in buckets.values() for n, bucket in enumerate(each) for m in bucket}
        self._rounds = [_Round([]) for _ in range(max(turns.values()) + 1)]
        for each, bucket in zip(self._rounds, buckets[world.ranks.rank], strict=False):
            each.bucket = bucket

        notices: dict[int, list[int]] = defaultdict(list)
        for number, matrix in enumerate(self._matrices):
            if (slot := mine.get(matrix)) is None:
                continue
            owner, replica = (
                owners[matrix],
                expert_replicas if EXPERT.search(matrix.name) else replicas,
            )
            is_near = not is_replicated or replica[owner] == replica[world.ranks.rank]
            is_source = is_near and not slot.shard.is_copy
            for piece in _span(matrix, slot).pieces():
                view = piece.view
                start = int(view.storage_offset() - slot.master.storage_offset())
                box = _HeldBox(slot, start, tuple(view.shape), view.stride(), is_source)
                self._rounds[turns[matrix]].held[owner].append(box)
                notices[owner] += [number, is_source, *piece.offset, *view.shape]
        for rank, numbers in self._deliver(notices):
            for owned in self._read_notices(numbers):
                self._rounds[turns[owned.matrix]].owned[rank].append(owned)
        self._count_transfers()

    @property
    def buckets(self) -> list[list[Matrix]]:
        """The matrices that this rank owns."""
        return [each.bucket for each in self._rounds if each.bucket]

    def apply(self, change: Callable[..., None], target: Values, *others: Values) -> None:
        """Call `change` for each bucket, and write what it leaves in its first argument back.

        It gets a dict of whole tensors by matrix for `target`, and one for each of `others`.
        """
        device, sources = self._world.device, (target, *others)
        for each in self._rounds:
            wholes = [
                {m: torch.empty(m.shape, dtype=torch.float32, device=device) for m in each.bucket}
                for _ in sources
            ]
            held, owned = _views(each, sources, wholes, only_sources=True)
            self._transfer(held, owned, each.gathers)
            if each.bucket:
                change(*wholes)
            held, owned = _views(each, sources[:1], wholes[:1], only_sources=False)
            self._transfer(owned, held, each.scatters)
            del wholes, owned  # before the next bucket is allocated

    def _holders(self, mine: Mapping[Matrix, OptimizerSlice]) -> dict[Matrix, int]:
        """The rank that has most of each matrix."""
        size, rank = self._world.ranks.world_size, self._world.ranks.rank
        held = np.zeros(len(self._matrices), np.int64)
        for number, matrix in enumerate(self._matrices):
            if (slot := mine.get(matrix)) is not None and not slot.is_copy:
                elements = sum(each.view.numel() for each in _span(matrix, slot).pieces())
                held[number] = elements * size + rank
        ranks = (self._world.all_reduce(held, "max") % size).tolist()
        return dict(zip(self._matrices, ranks, strict=True))

    def _deliver(self, notices: Mapping[int, list[int]]) -> Iterator[tuple[int, list[int]]]:
        """Send each rank its list of numbers. Yields the ones that this rank gets, by sender."""
        world, ranks = self._world, range(self._world.ranks.world_size)
        lengths, ones = [len(notices.get(rank, ())) for rank in ranks], [1] * len(ranks)
        coming = world.all_to_all(torch.tensor(lengths, device=world.device), ones, ones).tolist()
        numbers = [number for rank in ranks for number in notices.get(rank, ())]
        sent = torch.tensor(numbers, dtype=torch.long, device=world.device)
        received = world.all_to_all(sent, lengths, coming).cpu().split(coming)
        return ((rank, each.tolist()) for rank, each in enumerate(received) if len(each))

    def _read_notices(self, numbers: list[int]) -> Iterator[_OwnedBox]:
        unread = iter(numbers)
        for number in unread:
            matrix, is_source = self._matrices[number], bool(next(unread))
            offset, shape = (list(itertools.islice(unread, len(matrix.shape))) for _ in range(2))
            index = tuple(slice(at, at + n) for at, n in zip(offset, shape, strict=True))
            yield _OwnedBox(matrix, index, is_source)

    def _count_transfers(self) -> None:
        """As many for each round as keep what any rank sends or receives within a bucket."""
        me, volumes = self._world.ranks.rank, []
        for each, only_sources in itertools.product(self._rounds, (True, False)):
            wholes = {m: torch.empty(m.shape, device="meta") for m in each.bucket}
            ends = _views(each, [master_weights], [wholes], only_sources)
            volumes.append(max(sum(_sizes(end, me).values()) for end in ends))
        counts = iter(-(-self._world.all_reduce(np.array(volumes), "max") // BUCKET_ELEMENTS))
        for each in self._rounds:
            each.gathers, each.scatters = int(next(counts)), int(next(counts))

    @torch.no_grad()
    def _transfer(self, sources: Views, targets: Views, count: int) -> None:
        world, me = self._world, self._world.ranks.rank
        if own := targets.get(me):
            torch._foreach_copy_(own, sources[me])
        ranks = range(world.ranks.world_size)
        for turn in range(count):
            sent, received = (_rows(views, turn, count, me) for views in (sources, targets))
            lengths = [_sizes(views, me) for views in (sent, received)]
            buffer = torch.empty(sum(lengths[0].values()), dtype=torch.float32, device=world.device)
            for view, packed in _packed(sent, buffer):
                packed.copy_(view)
            buffer = world.all_to_all(buffer, *([n.get(r, 0) for r in ranks] for n in lengths))
            for view, packed in _packed(received, buffer):
                view.copy_(packed)


def master_weights(slot: OptimizerSlice) -> Tensor:
    return slot.master


def reduced_gradient(slot: OptimizerSlice) -> Tensor:
    assert slot.master.grad is not None
    return slot.master.grad


def _span(matrix: Matrix, slot: OptimizerSlice) -> Span:
    return Span.of_matrix(matrix.name, matrix, slot.shard, slot.master, slot.start)


def _views(
    turn: _Round,
    sources: Sequence[Values],
    wholes: Sequence[Mapping[Matrix, Tensor]],
    only_sources: bool,
) -> tuple[Views, Views]:
    """The views of this rank's slices by owner, and those of its whole matrices by holder."""
    held: Views = defaultdict(list)
    owned: Views = defaultdict(list)
    for values, tensors in zip(sources, wholes, strict=True):
        for rank, mine in turn.held.items():
            held[rank] += [b.view(values(b.slot)) for b in mine if b.is_source or not only_sources]
        for rank, theirs in turn.owned.items():
            owned[rank] += [
                tensors[b.matrix][b.index] for b in theirs if b.is_source or not only_sources
            ]
    return held, owned


def _sizes(views: Views, me: int) -> dict[int, int]:
    return {rank: sum(each.numel() for each in views[rank]) for rank in views if rank != me}


def _rows(views: Views, turn: int, count: int, me: int) -> Views:
    """The rows of each view that travel in one of `count` transfers."""

    def share(view: Tensor) -> Tensor:
        return view[len(view) * turn // count : len(view) * (turn + 1) // count]

    return {
        rank: [share(torch.atleast_1d(each)) for each in views[rank]]
        for rank in sorted(views)
        if rank != me
    }


def _packed(views: Views, buffer: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each view, with its place in the buffer."""
    start = 0
    for view in itertools.chain(*views.values()):
        yield view, buffer[start : start + view.numel()].view(view.shape)
        start += view.numel()
