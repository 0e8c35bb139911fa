"""Streaming: a source of unknown length, and a resumable reader of some of its shards.

A reader takes records a block at a time, shuffles them, and cuts the block into samples. Its whole
state is a `ReaderPosition`.
"""

import itertools
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from megatron_bridge.data.files import kept_open, let_go
from megatron_bridge.data.formats.base import DataRecord, DataShard, rough_size
from megatron_bridge.data.order import DataOrder, Ids
from megatron_bridge.data.records.encoding import Encoded, RecordEncoder
from megatron_bridge.data.records.notes import Notes
from megatron_bridge.data.sampling.packing import PackingRules, cut_in_memory
from megatron_bridge.data.sampling.pairs import PairSamples, pairs_in_memory
from megatron_bridge.data.sampling.samples import Sample, WholeDocuments, Windows
from megatron_bridge.data.stores.tokenized import TokenBlock
from megatron_bridge.seeds import derive_seed

_LARGEST_BLOCK_CHARACTERS = 1 << 23
UNTRAINED = "untrained"
"""The note that counts the rows which were dropped because they have nothing to train."""


@dataclass(frozen=True)
class Stream:
    shards: Sequence[DataShard]
    encoder: RecordEncoder
    readers: int
    shuffle_buffer: int
    rules: PackingRules
    whole_documents: bool | None
    has_pairs: bool = False


class ReaderPosition(NamedTuple):
    """Where the current block starts in the epoch, and how many of its samples have been read."""

    shard: int = 0
    record: int = 0
    block: int = 0
    given: int = 0
    left_out: str = ""
    """The block's documents that were read before a branch cut it anew, as bits in hexadecimal."""


_Item = tuple[DataRecord, bool, ReaderPosition]
"""A record, whether it continues a document, and the position after it."""


class _Cut(NamedTuple):
    """A block as samples."""

    samples: Windows | WholeDocuments | PairSamples
    order: Ids
    """The order in which the samples are read."""
    documents: dict[int, list[Encoded]]
    """By their numbers in the block, in the order of the tokens. A pair counts as one."""


class StreamReader:
    """`read` is a pure function. It is fast when it continues where the last call ended."""

    def __init__(self, stream: Stream, seed: int, index: int) -> None:
        self._stream = stream
        self._seed = seed
        self._index = index
        self._ended_at: tuple[int, ReaderPosition] | None = None
        self._samples: Iterator[tuple[Sample, ReaderPosition]] = iter(())
        self._notes = Notes()

    def take_notes(self) -> Notes:
        """The warnings about the blocks that were read since the last call."""
        notes, self._notes = self._notes, Notes()
        return notes

    def read(
        self, epoch: int, place: ReaderPosition, count: int
    ) -> tuple[list[Sample], ReaderPosition]:
        """Fewer than `count` samples means that this reader has finished the epoch."""
        if self._ended_at != (epoch, place):
            self._samples = self._from(epoch, place)
        self._ended_at = None
        found = list(itertools.islice(self._samples, count))
        if len(found) < count:
            place = ReaderPosition(shard=len(self._stream.shards))
        elif found:
            place = found[-1][1]
        self._ended_at = epoch, place
        return [sample for sample, _ in found], place

    def without_read_documents(self, epoch: int, place: ReaderPosition) -> ReaderPosition:
        """The same place in any cut: the block's start, less the documents that were read whole."""
        if not place.given:
            return place
        with closing(self._records(epoch, place)) as records:
            samples, order, documents = self._cut(self._next_block(records), epoch, place)
        ends = np.cumsum([sum(len(each.ids) for each in parts) for parts in documents.values()])
        numbers, shift = list(documents), self._stream.rules.shift

        def with_labels_in(indices: Ids) -> set[int]:
            ranges = (each for index in indices.tolist() for each in samples.ranges(index))
            edges = (ends.searchsorted([a + shift, b - 1], "right") for a, b in ranges)
            return {number for first, last in edges for number in numbers[first : last + 1]}

        read = with_labels_in(order[: place.given]) - with_labels_in(order[place.given :])
        bits = int(place.left_out or "0", 16) + sum(1 << number for number in read)
        return place._replace(given=0, left_out=f"{bits:x}" if bits else "")

    def _from(self, epoch: int, place: ReaderPosition) -> Iterator[tuple[Sample, ReaderPosition]]:
        def records() -> Iterator[_Item]:  # called again if other readers needed the open file
            return self._records(epoch, place)

        try:
            while block := self._next_block(kept_open(records)):
                samples, order, _ = self._cut(block, epoch, place)
                for given in range(place.given, len(samples)):
                    index = order[given : given + 1]
                    (sample,), origins = samples.read(index, index), samples.origins(index[0])
                    yield sample._replace(origins=origins), place._replace(given=given + 1)
                place = block[-1][2]._replace(block=place.block + 1)
        finally:
            let_go(records)

    def _records(self, epoch: int, start: ReaderPosition) -> Generator[_Item, None, None]:
        shards = self._stream.shards
        order = _shuffle(derive_seed(self._seed, "shards", epoch), len(shards))
        mine = order[self._index :: self._stream.readers]
        for shard in range(start.shard, len(mine)):
            continues = False
            for number, record in enumerate(shards[mine[shard]].records(), 1):
                if (shard, number) > (start.shard, start.record):
                    yield record, continues, ReaderPosition(shard, number)
                continues = not record.ends_document

    def _next_block(self, records: Iterator[_Item]) -> list[_Item]:
        block, size = [], 0
        for each in itertools.islice(records, self._stream.shuffle_buffer):
            block.append(each)
            if (size := size + rough_size(each[0].content)) > _LARGEST_BLOCK_CHARACTERS:
                break
        return block

    def _cut(self, block: list[_Item], epoch: int, place: ReaderPosition) -> _Cut:
        stream, rules = self._stream, self._stream.rules
        seed = derive_seed(self._seed, "stream", epoch, self._index, place.block)
        encoded = stream.encoder.encode([each[0] for each in block], block[0][1])
        self._notes.update((text, 1, each.where) for each in encoded for text in each.notes)
        if stream.has_pairs:
            listed = [encoded[first : first + 2] for first in range(0, len(encoded), 2)]
            numbers = list(range(len(listed)))
        else:
            listed = _documents(encoded)
            numbers = _shuffle(seed, len(listed)).tolist()
        left_out = int(place.left_out or "0", 16)
        documents = {number: listed[number] for number in numbers if not left_out >> number & 1}
        tokens = TokenBlock([each for parts in documents.values() for each in parts])
        samples: Windows | WholeDocuments | PairSamples
        if stream.has_pairs:
            samples, counts = pairs_in_memory(tokens, rules)
            dropped = counts.untrained + (counts.too_long if rules.too_long == "drop" else 0)
        else:
            samples, dropped = cut_in_memory(tokens, rules, stream.whole_documents)
        if dropped:
            self._notes.update([(UNTRAINED, dropped, "")])
        return _Cut(samples, _shuffle(derive_seed(seed, "samples"), len(samples)), documents)


def _documents(encoded: list[Encoded]) -> list[list[Encoded]]:
    documents: list[list[Encoded]] = []
    for each in encoded:
        if not documents or documents[-1][-1].ends_document:
            documents.append([])
        documents[-1].append(each)
    if documents:  # a document that the block cuts off must not run into the next one
        documents[-1][-1] = documents[-1][-1]._replace(ends_document=True)
    return documents


def _shuffle(seed: int, size: int) -> Ids:
    """Not NumPy's shuffle, whose permutations may change between releases."""
    return DataOrder(seed, size).take(0, size) if size else np.empty(0, np.int64)
