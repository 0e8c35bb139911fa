"""Carries a checkpoint's data state over to a recipe whose sources or `seq_length` may differ."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from megatron_bridge.config.sections.base import Split
from megatron_bridge.config.sections.data import DataConfig
from megatron_bridge.core.progress import Progress, Rollback
from megatron_bridge.core.saved_state import StoredBlend, StoredBranch, StoredFeed, StoredOrder
from megatron_bridge.data.loading.run_order import read_blend, recipe_shares, stored_blend
from megatron_bridge.data.sampling.blend import Anchor
from megatron_bridge.data.sampling.sampler import Shuffle
from megatron_bridge.data.sampling.streams import Stream
from megatron_bridge.data.sources.corpus import Corpus
from megatron_bridge.data.sources.fingerprints import KnownSource, known_sources, match_sources


class SavedRun(Protocol):
    """The fields of a checkpoint's manifest that the data state depends on."""

    @property
    def feed(self) -> StoredFeed | None: ...
    @property
    def data(self) -> Mapping[Split, str]: ...
    @property
    def recipe(self) -> Mapping[str, Any]: ...
    @property
    def progress(self) -> Progress: ...
    @property
    def rollbacks(self) -> Sequence[Rollback]: ...


class Carried(NamedTuple):
    """How one of the recipe's sources goes on."""

    source: KnownSource
    before: int | None
    """Its index among the checkpoint's sources."""
    way: Literal["new", "same samples", "same documents", "same share", "cut anew", "restarted"]
    samples: int = 0
    """How many it counts as having supplied."""


@dataclass(frozen=True)
class Continuation:
    """A checkpoint's data state, in terms of the recipe's sources."""

    is_branching: bool
    before: list[KnownSource]
    supplied: Sequence[int]
    """The samples that each source of `before` has supplied."""
    carried: list[Carried]
    shuffles: tuple[Shuffle, ...]
    anchor: Anchor
    """Where the sources stand at the checkpoint."""
    recomputed: list[int] | None
    """`anchor.counts` by the recipe's weights. None if a requested blend needs a dropped source."""
    has_other_weights: bool
    ends_request: bool
    """Whether a requested blend was in force, and gives way to the recipe's weights."""
    order: StoredOrder
    earlier_orders: tuple[str, ...]
    branch: StoredBranch | None
    streams: dict[int, Any]
    streams_as_cut_before: dict[int, Stream]
    """The streams whose states count the samples of another cut."""


def continuation(saved: SavedRun, corpus: Corpus, seed: int, *, branching: bool) -> Continuation:
    """Reads no data, and refuses nothing. No source repeats or misses a sample of the same cut."""
    config = DataConfig.model_validate(saved.recipe["data"])
    length = saved.recipe["model"].get("seq_length", 1) if branching else corpus.seq_length
    before, parts = known_sources(config, saved.data["train"], length), corpus.splits["train"]
    named = zip(parts, corpus.fingerprints["train"].split("; "), strict=True)
    now = [KnownSource(part.name, fingerprint, corpus.seq_length) for part, fingerprint in named]
    samples = saved.progress.samples
    # Without this record, a run has one source, which is no stream, and has skipped nothing.
    feed = saved.feed or StoredFeed(position=samples, source_samples=(samples,), streams={})
    carried = [
        Carried(source, None, "new")
        if index is None
        else _carry(source, index, before[index], feed.source_samples[index])
        for source, index in zip(now, match_sources(before, now, branching), strict=True)
    ]
    earlier = [Shuffle(*each) for each in feed.shuffles] or [
        Shuffle.of(saved.recipe["seed"], key) for key in range(len(before))
    ]
    kept = [None if each.before is None else earlier[each.before] for each in carried]
    shuffles = _with_new_shuffles(kept, seed)
    keys, old_keys = [each.key for each in shuffles], [each and each.key for each in kept]

    def is_usable(blend: StoredBlend) -> bool:
        return set(blend.requested or ()) <= set(old_keys)

    at_save = feed.blend or StoredBlend(position=feed.position, samples={})
    shares = recipe_shares(corpus.blend, feed.position, keys)
    has_other_weights = feed.recipe_shares is not None and (
        feed.recipe_shares != shares or not set(shares) <= set(old_keys)
    )
    ends_request = bool(at_save.requested) and (has_other_weights or not is_usable(at_save))
    anchor = read_blend(at_save, old_keys)._replace(counts=np.array([c.samples for c in carried]))
    if ends_request:
        anchor = anchor._replace(shares=None)

    order, recomputed, goes_on_alike = feed.order, None, False
    if order.blend is None or is_usable(order.blend):
        blend = corpus.blend
        if order.blend:
            start = read_blend(order.blend, old_keys)
            blend = blend.continued(start)
            order = order.model_copy(update={"blend": stored_blend(start, keys)})
        reached = blend.anchor_at(feed.position)
        recomputed = reached.counts.tolist()
        goes_on_alike = recomputed == anchor.counts.tolist() and reached.shares == anchor.shares
    earlier_orders, branch = feed.earlier_orders, feed.branch
    if not goes_on_alike or (branching and has_other_weights):
        earlier_orders += (order.model_dump_json(exclude_defaults=True),)
        order = order.model_copy(update={"samples": samples, "blend": stored_blend(anchor, keys)})
    if branching:
        skipped = {*(branch.skipped if branch else ()), *(each.skipped for each in saved.rollbacks)}
        branch = StoredBranch(
            step=saved.progress.step, samples=samples, skipped=tuple(sorted(skipped)), streams={}
        )
        earlier_orders = ()

    streams, as_cut_before = {}, {}
    for index, (each, part) in enumerate(zip(carried, parts, strict=True)):
        if isinstance(part.content, Stream) and each.before is not None and each.samples:
            streams[index] = feed.streams[each.before]
            if each.way == "cut anew":
                as_cut_before[index] = before[each.before].as_it_was_cut(part.content)
    return Continuation(
        is_branching=branching,
        before=before,
        supplied=feed.source_samples,
        carried=carried,
        shuffles=shuffles,
        anchor=anchor,
        recomputed=recomputed,
        has_other_weights=has_other_weights,
        ends_request=ends_request,
        order=order,
        earlier_orders=earlier_orders,
        branch=branch,
        streams=streams,
        streams_as_cut_before=as_cut_before,
    )


def _carry(source: KnownSource, index: int, before: KnownSource, samples: int) -> Carried:
    if source.has_samples_of(before) or not samples:
        return Carried(source, index, "same samples", samples)
    if source.is_stream and source.has_blocks_of(before):
        return Carried(source, index, "cut anew", samples)
    if source.is_stream:
        return Carried(source, index, "restarted")
    if source.has_documents_of(before):
        return Carried(source, index, "same documents", samples)
    # The samples read so far are scattered over the source, and no new sample lines up with them.
    return Carried(source, index, "same share", -(-samples * source.size // before.size))


def _with_new_shuffles(kept: Sequence[Shuffle | None], seed: int) -> tuple[Shuffle, ...]:
    """A new source gets the shuffle that it would have in a new run, unless an old one has that."""
    taken = {each.key for each in kept if each}
    own = {index for index, each in enumerate(kept) if each is None} - taken
    free = (key for key in itertools.count() if key not in taken and key not in own)
    return tuple(
        each or Shuffle.of(seed, index if index in own else next(free))
        for index, each in enumerate(kept)
    )
