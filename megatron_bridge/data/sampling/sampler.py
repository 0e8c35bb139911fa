"""Combines the blend with each source's shuffle, to name the sample at each position of a run."""

import copy
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from megatron_bridge.data.order import PADDING, DataOrder, Ids, LocalOrder, Skipped, kept_ranges
from megatron_bridge.data.sampling.blend import Blend
from megatron_bridge.seeds import derive_seed

# The blend's overhead is the same for a step's worth of positions as for this many.
_BLOCK = 1024


class Shuffle(NamedTuple):
    """What a source's randomness depends on. It keeps this if it moves in the recipe's list."""

    key: int
    """Unique among the run's sources: usually the index that the source had when it joined."""
    seed: int

    @classmethod
    def of(cls, run_seed: int, key: int) -> Self:
        return cls(key, derive_seed(run_seed, "source", key) if key else run_seed)


class Draw(NamedTuple):
    """Identifies the sample in each row of a batch. A padding row has -1 in every field."""

    sources: Ids
    turns: Ids
    """How many samples the source has supplied before, in all epochs. In evaluation, the index."""
    indices: Ids
    """The sample's index in its source. For a stream, the same as `turns`."""
    sample_ids: Ids
    """Unique in the split: the sources of known size end to end, then the streams interleaved."""
    keys: Ids
    """The source's `Shuffle.key`. In evaluation, its index."""

    @classmethod
    def join(cls, draws: Sequence["Draw"]) -> "Draw":
        return cls(*map(np.concatenate, zip(*draws, strict=True)))

    @classmethod
    def of_ids(cls, sample_ids: Ids, sizes: Sequence[int]) -> "Draw":
        offsets = np.cumsum([0, *sizes])
        sources = offsets.searchsorted(sample_ids, "right") - 1
        indices = np.where(sample_ids == PADDING, PADDING, sample_ids - offsets[sources])
        return cls(sources, indices, indices, sample_ids, sources)

    def rows(self, start: int, count: int) -> "Draw":
        """`count` rows from `start` on, padded if there are too few."""
        parts = (each[start : start + count] for each in self)
        return Draw(*(np.append(part, np.full(count - len(part), PADDING)) for part in parts))


_NO_ROWS = Draw(*np.empty((len(Draw._fields), 0), np.int64))


class Sampler:
    def __init__(
        self,
        seed: int,
        sizes: Sequence[int | None],
        blend: Blend,
        window: int | None = None,
        shuffles: Sequence[Shuffle] = (),
    ) -> None:
        self.blend = blend
        self.shuffles = tuple(shuffles or (Shuffle.of(seed, key) for key in range(len(sizes))))
        self._keys = np.array([each.key for each in self.shuffles])
        self._orders = {
            source: LocalOrder(seed, size, window) if window else DataOrder(seed, size)
            for source, ((_, seed), size) in enumerate(zip(self.shuffles, sizes, strict=True))
            if size is not None
        }
        is_stream = np.array([size is None for size in sizes])
        offsets = np.cumsum([0, *(size or 0 for size in sizes)])
        self._first_ids = np.where(is_stream, offsets[-1] + is_stream.cumsum() - 1, offsets[:-1])
        self._id_strides = np.where(is_stream, is_stream.sum(), 1)
        self._start, self._block = 0, _NO_ROWS

    def with_blend(self, blend: Blend) -> Self:
        """A copy, since the prefetch thread may be drawing from this one."""
        sampler = copy.copy(self)
        sampler.blend, sampler._start, sampler._block = blend, 0, _NO_ROWS
        return sampler

    def draw(self, samples: int, count: int, skipped: Skipped) -> Draw:
        """The `count` samples that a run takes after its first `samples`."""
        return Draw.join([self._take(*each) for each in kept_ranges(samples, count, skipped)])

    def _take(self, position: int, count: int) -> Draw:
        if not self._start <= position <= self._start + len(self._block.sources) - count:
            self._start, self._block = position, self._compute(position, max(count, _BLOCK))
        return self._block.rows(position - self._start, count)

    def _compute(self, position: int, count: int) -> Draw:
        sources, turns = self.blend.take(position, count)
        indices = turns.copy()
        for source in np.unique(sources).tolist():
            if source in self._orders:
                rows = np.flatnonzero(sources == source)
                indices[rows] = self._orders[source].take(int(turns[rows[0]]), len(rows))
        sample_ids = self._first_ids[sources] + indices * self._id_strides[sources]
        return Draw(sources, turns, indices, sample_ids, self._keys[sources])
