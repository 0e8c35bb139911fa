"""Checks that the ranks' replicas of the weights are equal, and names the hooks that held them."""

import logging
import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.core.bus import HookError
from megatron_bridge.core.run import Ranks
from megatron_bridge.core.shapes import EMBEDDING
from megatron_bridge.engine.engine import Engine
from megatron_bridge.engine.optim.ddp import ParamSlice, without_padding
from megatron_bridge.engine.optim.fingerprints import fingerprint

_Copy = tuple[str, tuple[int, ...], int]
"""A parameter's name, and the offset and flat start of a rank's slice of it."""

_Copies = dict[_Copy, tuple[int, float]]
"""The fingerprint and the norm of each slice."""

_log = logging.getLogger(__name__)


class ReplicaCheck:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._holders: dict[str, set[str]] = defaultdict(set)
        self._others: set[str] = set()
        self._has_warned = False

    def note_holder(self, hook: str | None, names: Iterable[str]) -> None:
        if hook is not None:
            self._holders[hook].update(names)

    def note_access(self, hook: str | None) -> None:
        """The hook could change weights through their gradients, a patch or the engine."""
        if hook is not None:
            self._others.add(hook)

    def guard(self, engine: Engine) -> None:
        """The comparison that the trainer makes unasked. A collective."""
        if self._recipe.numeric_checks.compare_replicas:
            self.compare(engine)
        else:
            engine.states.check_weights_unchanged()

    def compare(self, engine: Engine) -> None:
        """A collective: one all-reduce of four numbers a parameter, unless replicas differ.

        Each slice has one owner. If its copies are equal to it, the fingerprints of all ranks add
        up to a multiple of the owners' fingerprints.
        """
        engine.states.check_weights_unchanged()
        world, names = engine.world, list(engine.model.shapes)
        if world.ranks.world_size == 1:
            return
        places = {name: place for place, name in enumerate(names)}
        table = np.zeros((len(names), 4), np.int64)
        mine: dict[_Copy, tuple[ParamSlice, int]] = {}
        for part, value in self._fingerprints(engine):
            shard = part.shard
            mine[shard.name, shard.blocks[0].offset, part.start] = part, value
            table[places[shard.name]] += (value, 1, *((0, 0) if part.is_copy else (value, 1)))
        total, holders, owners_total, owners = world.all_reduce(table, "sum").T
        is_unequal = total != owners_total * (holders // np.maximum(owners, 1))
        if unequal := {names[place] for place in np.flatnonzero(is_unequal)}:
            copies = {
                key: (value, float(part.live.float().norm()))
                for key, (part, value) in mine.items()
                if key[0] in unequal
            }
            self._explain(engine, copies)

    def _fingerprints(self, engine: Engine) -> Iterator[tuple[ParamSlice, int]]:
        optimizer, world = engine.optimizer, engine.world
        parts: list[ParamSlice]
        if self._recipe.parallel.gathers_weights_late or optimizer.precision.quantized_params:
            parts = [*optimizer.slots, *optimizer.frozen]  # the rest is stale, or has no flat view
            if world.ranks.pp_size > 1:  # two stages slice a tied embedding in different places
                parts = [each for each in parts if each.shard.name != EMBEDDING]
        else:
            parts = [ParamSlice.whole(shard, world.groups) for shard in engine.model.shards]
        if not (parts := [each for each in parts if each.shard.blocks]):
            return
        values = [
            fingerprint(without_padding(part.live, part)) + optimizer.edits.of(part.shard.name)
            for part in parts
        ]
        for part, value in zip(parts, torch.stack(values).tolist(), strict=True):
            # Scrambled, so that the differences of two ranks cannot cancel in the sum.
            yield part, zlib.crc32(value.to_bytes(8, "little", signed=True))

    def _explain(self, engine: Engine, mine: _Copies) -> None:
        names = {name for name, *_ in mine}
        holders = {hook: held & names for hook, held in self._holders.items()}
        reports = engine.world.gather_objects((engine.world.ranks, mine, holders, self._others))
        for name, one, other, is_close in _differences([report[:2] for report in reports]):
            found = f"{name} differs between ranks {one.rank} and {other.rank}"
            if is_close and self._may_round_differently(engine, one, other):
                if engine.world.ranks.is_main and not self._has_warned:
                    _log.warning("%s. Set deterministic=true to rule out rounding.", found)
                self._has_warned = True
            elif hooks := {h for _, _, held, _ in reports for h in held if name in held[h]}:
                raise HookError(
                    f"{found}, and {_hooks(hooks)} held it through run.parameters. A hook must "
                    "change the weights in the same way on every rank."
                )
            elif hooks := set[str]().union(*(others for *_, others in reports)):
                raise HookError(
                    f"{found}, and {_hooks(hooks)} could reach it or its gradient. "
                    "Look for a change that is made on some ranks only, or for faulty hardware."
                )
            else:
                raise RuntimeError(
                    f"{found}. Look for a hook or a patch that changes weights or losses on some "
                    "ranks only, or for faulty hardware."
                )

    def _may_round_differently(self, engine: Engine, one: Ranks, other: Ranks) -> bool:
        """Tensor-parallel ranks each compute the gradient of a weight that they all hold whole."""
        is_exact = engine.world.device.type == "cpu" or self._recipe.deterministic
        return one.tp_rank != other.tp_rank and not is_exact


def _differences(
    reports: list[tuple[Ranks, _Copies]],
) -> Iterator[tuple[str, Ranks, Ranks, bool]]:
    """Yields a parameter, two ranks on which it differs, and whether its norms are close.

    A rank is compared with the first that has its tensor-parallel rank, and that one with rank 0's.
    """
    first: dict[object, tuple[Ranks, int, float]] = {}
    for ranks, copies in reports:
        for copy, (value, norm) in copies.items():
            peer = first.setdefault((copy, ranks.tp_rank), (ranks, value, norm))
            if peer[0] == ranks:
                peer = first.setdefault(copy, peer)
            if peer[1] != value:
                yield copy[0], peer[0], ranks, math.isclose(peer[2], norm, rel_tol=1e-3)


def _hooks(names: set[str]) -> str:
    return f"hook{'s' if len(names) > 1 else ''} {', '.join(map(repr, sorted(names)))}"
