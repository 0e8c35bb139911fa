"""The training split's samples in order, and the data state that a checkpoint saves. No torch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from megatron_bridge.core.progress import Source
from megatron_bridge.core.saved_state import StoredFeed, StoredOrder
from megatron_bridge.data.loading.continuation import Continuation, SavedRun, continuation
from megatron_bridge.data.loading.run_order import (
    OrderHistory,
    RunOrder,
    recipe_shares,
    stored_blend,
)
from megatron_bridge.data.loading.stream_cursor import Peers, StreamCursor
from megatron_bridge.data.order import PADDING, Skipped
from megatron_bridge.data.sampling.blend import Anchor
from megatron_bridge.data.sampling.sampler import Draw, Sampler, Shuffle
from megatron_bridge.data.sampling.samples import Sample, SampleSet
from megatron_bridge.data.sampling.streams import Stream
from megatron_bridge.data.sources.corpus import Corpus
from megatron_bridge.data.sources.dataset_builder import SourceSplit
from megatron_bridge.data.workers import BackgroundThread

Rows = list[Sample | None]


def read_rows(parts: Sequence[SourceSplit], draw: Draw, in_background: bool | None = None) -> Rows:
    """Rows of padding and of streams are None. `in_background` selects the sources to read."""
    rows: Rows = [None] * len(draw.sources)
    for source in set(draw.sources.tolist()) - {PADDING}:
        content = parts[source].content
        if isinstance(content, SampleSet) and in_background in (None, content.reads_in_background):
            places = np.flatnonzero(draw.sources == source)
            samples = content.read(draw.indices[places], draw.turns[places])
            for place, sample in zip(places.tolist(), samples, strict=True):
                rows[place] = sample
    return rows


class Feed:
    """`samples` counts what the run has trained on. `skipped` is what its rollbacks skip."""

    order: RunOrder
    _cursors: dict[int, StreamCursor]

    def __init__(self, corpus: Corpus, seed: int, peers: Peers) -> None:
        self.parts = corpus.splits["train"]
        self._corpus, self._seed, self._peers = corpus, seed, peers
        self._background = BackgroundThread()
        self._consumed = np.zeros(len(self.parts), np.int64)
        self._history = OrderHistory()
        self._is_branching = False
        self._shuffle(())

    def draw(self, samples: int, count: int, skipped: Skipped) -> Draw:
        return self.order.draw(samples, count, skipped)

    def consume(self, draw: Draw) -> Rows:
        """Move past a global batch, and return its rows that come from streams. A collective."""
        np.maximum.at(self._consumed, draw.sources, draw.turns + 1)
        rows: Rows = [None] * len(draw.sources)
        for source, cursor in self._cursors.items():
            places = np.flatnonzero(draw.sources == source)
            for place, sample in zip(places.tolist(), cursor.take(draw.turns[places]), strict=True):
                rows[place] = sample
        return rows

    def sources(self) -> tuple[Source, ...]:
        sources = []
        for index, part in enumerate(self.parts):
            taken = int(self._consumed[index])
            epochs = taken / part.size if part.size else float(self._cursors[index].epoch)
            sources.append(Source(name=part.name, size=part.size, samples=taken, epochs=epochs))
        return tuple(sources)

    def steer(
        self, samples: int, skipped: Skipped, skip: int, weights: Sequence[float] | None
    ) -> None:
        """Pass over `skip` samples, and then blend by `weights`, if they are given."""
        order = self.order.skipping(samples, skip) if skip else self.order
        if weights is not None:
            order = order.blending(samples, skipped, weights)
        self._follow(order)
        if skip:
            self._count_up_to(order.position(samples, skipped))

    def catch_up(self, samples: int, skipped: Skipped, left: Anchor) -> None:
        """After a rollback that skips data, each source goes on from where the run `left` it."""
        self._follow(self.order.standing_at(samples, left))
        self._count_up_to(self.order.position(samples, skipped))

    def state_dict(self, samples: int, skipped: Skipped = ()) -> StoredFeed:
        order, shuffles = self.order, self.order.sampler.shuffles
        anchor = order.anchor(samples, skipped)
        is_usual = all(each == Shuffle.of(self._seed, index) for index, each in enumerate(shuffles))
        return StoredFeed(
            position=anchor.start,
            source_samples=tuple(anchor.counts.tolist()),
            streams={index: cursor.state() for index, cursor in self._cursors.items()},
            shuffles=() if is_usual else tuple((key, seed) for key, seed in shuffles),
            recipe_shares=recipe_shares(self._corpus.blend, anchor.start, order.keys),
            blend=stored_blend(anchor, order.keys),
            order=order.stored,
            earlier_orders=self._history.stored(),
            branch=order.branch,
        )

    def load_state_dict(self, saved: SavedRun) -> None:
        """Go on from the manifest of one of this run's checkpoints, to resume or to roll back.

        Sources that had supplied nothing may have been added or removed since.
        """
        self._load(continuation(saved, self._corpus, self._seed, branching=False))

    def branch(self, saved: SavedRun) -> None:
        """Go on from the manifest of another run's checkpoint. With a stream, a collective.

        Sources that both runs have go on where they stood, new ones begin at their start, and this
        recipe's weights hold from here on. `saved.rollbacks` skip their data here too, whether or
        not this run lists them among its own. The run's count of samples must go on from `saved`.
        """
        self._load(continuation(saved, self._corpus, self._seed, branching=True))

    def follow_rollback(self, kept: SavedRun) -> None:
        """Load what a rollback to the checkpoint that was just loaded has recorded."""
        (self.branch if self._is_branching else self.load_state_dict)(kept)

    def go_back(self, samples: int, streams: Mapping[int, Any]) -> bool:
        """Take the order that held after `samples` samples. Returns False if it is forgotten.

        Streams are read from the earlier states in `streams`, or else from the run's start.
        """
        if (stored := self._history.at(samples, self.order.stored)) is None:
            return False
        self.order = self.order.following(stored)
        at_branch = self.order.branch.streams if self.order.branch else {}
        for index, cursor in self._cursors.items():
            cursor.load_state(streams.get(index) or at_branch.get(self.order.keys[index]))
        return True

    def go_to(self, position: int, stream_states: Mapping[int, Any]) -> None:
        self._count_up_to(position)
        for index, cursor in self._cursors.items():
            cursor.load_state(stream_states.get(index))

    def close(self) -> None:
        self._background.close()

    def _load(self, found: Continuation) -> None:
        if found.shuffles != self.order.sampler.shuffles:
            self._shuffle(found.shuffles)
        streams, branch = dict(found.streams), found.branch
        for index, stream in found.streams_as_cut_before.items():
            before = self._cursor(index, stream)
            before.load_state(streams[index])
            streams[index] = before.state_for_another_cut(int(found.anchor.counts[index]))
        self._is_branching = found.is_branching
        if branch and found.is_branching:
            by_key = {self.order.keys[index]: state for index, state in streams.items()}
            branch = branch.model_copy(update={"streams": by_key})
        self.order = replace(self.order, branch=branch).following(found.order)
        self._history = OrderHistory(found.earlier_orders)
        self.go_to(found.anchor.start, streams)

    def _shuffle(self, shuffles: Sequence[Shuffle]) -> None:
        corpus, sizes = self._corpus, [part.size for part in self.parts]
        sampler = Sampler(self._seed, sizes, corpus.blend, corpus.shuffle_window, shuffles)
        self.order = RunOrder(corpus.blend, sampler, StoredOrder())
        self._cursors = {
            index: self._cursor(index, part.content)
            for index, part in enumerate(self.parts)
            if isinstance(part.content, Stream)
        }

    def _cursor(self, index: int, stream: Stream) -> StreamCursor:
        seed = self.order.sampler.shuffles[index].seed
        return StreamCursor(self.parts[index].name, stream, seed, self._peers, self._background)

    def _follow(self, order: RunOrder) -> None:
        if order.stored.samples != self.order.stored.samples:
            self._history.add(self.order.stored)
        self.order = order

    def _count_up_to(self, position: int) -> None:
        self._consumed = np.array(self.order.sampler.blend.counts(position))
