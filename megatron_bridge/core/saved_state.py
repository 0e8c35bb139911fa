"""Under which key each tensor of a run is stored, and which rank writes it."""

from collections.abc import Iterator

from megatron_bridge.checkpoint.manifest import Index
from megatron_bridge.engine.distributed.shards import replica_group
from megatron_bridge.engine.distributed.spans import Span
from megatron_bridge.engine.model.model import Model
from megatron_bridge.engine.optim.optimizer import MOMENTS, Optimizer
from megatron_bridge.engine.optim.parameter_state import ShardedState

WEIGHTS, SCALING = "weights/", "scaling/"


def stored_weights(index: Index) -> set[str]:
    return {key.removeprefix(WEIGHTS) for key in index if key.startswith(WEIGHTS)}


def stored_moments(index: Index) -> set[str]:
    """The names of the parameters that have been updated."""
    return {key.rpartition("/")[2] for key in index if key.startswith("optimizer/")}


def moment_key(moment: str, name: str) -> str:
    return f"optimizer/{moment}/{name}"


def state_key(state: str, name: str) -> str:
    return f"states/{state}/{name}"


def buffer_spans(model: Model) -> Iterator[Span]:
    for name, buffer in model.buffers():
        yield Span.of_tensor(WEIGHTS + name, buffer)


def frozen_spans(optimizer: Optimizer) -> Iterator[Span]:
    """These have no master copy."""
    for share in optimizer.frozen:
        yield Span.of_shard(WEIGHTS + share.shard.name, share.shard, share.live, share.start)


def master_spans(optimizer: Optimizer) -> Iterator[Span]:
    """A trained weight is stored once, in fp32. The live one is that value, rounded."""
    for slot in optimizer.slots:
        yield Span.of_shard(WEIGHTS + slot.shard.name, slot.shard, slot.master, slot.start)


def moment_spans(optimizer: Optimizer) -> Iterator[Span]:
    for slot in optimizer.slots:
        for moment in MOMENTS if slot.adam_state else ():
            key = moment_key(moment, slot.shard.name)
            yield Span.of_shard(key, slot.shard, slot.adam_state[moment], slot.start)


def state_spans(optimizer: Optimizer, name: str, state: ShardedState) -> Iterator[Span]:
    for slot in optimizer.slots:
        key = state_key(name, slot.shard.name)
        yield Span.of_shard(key, slot.shard, state[slot.shard.name], slot.start)


def spans_to_write(
    model: Model, optimizer: Optimizer, states: dict[str, ShardedState]
) -> list[Span]:
    """Over all ranks, every value once."""
    spans = [*master_spans(optimizer), *moment_spans(optimizer)]
    for name, state in states.items():
        spans += state_spans(optimizer, name, state)
    spans += [*frozen_spans(optimizer), *buffer_spans(model)]
    copies = {share.shard.name for share in (*optimizer.slots, *optimizer.frozen) if share.is_copy}
    for name, _ in model.buffers():
        if model.groups.tp.rank() > 0 or replica_group(name, model.groups).rank() > 0:
            copies.add(name)
    return [span for span in spans if span.key.rpartition("/")[2] not in copies]
