"""Samples, cut from a token store as fixed-length windows or as whole documents."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatron_bridge.data.files import FileArray
from megatron_bridge.data.order import Ids
from megatron_bridge.data.stores.base import Range, TokenSpan, TokenStore, concatenate


class Sample(NamedTuple):
    """One row of a batch, before padding."""

    tokens: NDArray[Any]
    labels: NDArray[Any]
    loss_mask: NDArray[Any] | None
    """None means all ones."""
    document_lengths: Sequence[int]
    origins: Sequence[str] = ()
    """Where it came from, if that cannot be looked up later."""
    extras: Mapping[str, NDArray[Any]] | None = None
    is_masked: bool = False
    """For an encoder, whether MLM masking has been applied already."""
    rejected: "Sample | None" = None
    """For a preference pair, its second row. The first has the chosen answer."""


class SampleSet(ABC):
    """The samples of a source of known size, which can be read by index."""

    reads_in_background = True

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, indices: Ids, turns: Ids) -> list[Sample]:
        """The samples at `indices`. `turns`, as in `Draw`, seed any randomness."""

    @abstractmethod
    def origins(self, index: int) -> list[str]:
        """Where each document of a sample came from."""

    def read_by_workers(self, count: int) -> AbstractContextManager[None]:
        """While in this context, other processes do the reading, if that helps."""
        return nullcontext()


@dataclass(eq=False)
class Windows(SampleSet):
    """Sample `i` is the `seq_length` tokens from `i * seq_length` on, with shifted labels."""

    store: TokenStore
    part: Range
    seq_length: int
    packing: bool
    keep_rest: bool = False
    kept: Ids | FileArray | None = None
    """If some windows are dropped, the numbers of the others."""

    def __len__(self) -> int:
        if self.kept is not None:
            return len(self.kept)
        whole, rest = divmod(max(0, self.part[1] - self.part[0] - 1), self.seq_length)
        return whole + 1 if self.keep_rest and rest else whole

    def read(self, indices: Ids, turns: Ids) -> list[Sample]:
        ranges = [self._range(index) for index in indices.tolist()]
        return list(map(self._sample, ranges, self.store.read(ranges)))

    def origins(self, index: int) -> list[str]:
        start, stop = self._range(index)
        starts = [start, *self.store.document_starts(start, stop - 1).tolist()]
        return list(map(self.store.locate, starts))

    def ranges(self, index: int) -> list[Range]:
        return [self._range(index)]

    def _range(self, index: int) -> Range:
        index = index if self.kept is None else self.kept.item(index)
        start = self.part[0] + index * self.seq_length
        return start, min(start + self.seq_length + 1, self.part[1])

    def _sample(self, where: Range, span: TokenSpan) -> Sample:
        count = len(span.ids) - 1
        mask = None if span.trained is None else span.trained[1:]
        edges = [0, count]
        if self.packing and len(starts := self.store.document_starts(*where, span.ids)):
            mask = np.ones(count, bool) if mask is None else mask.copy()
            mask[starts - where[0] - 1] = False  # nothing predicts a document's first token
            edges = sorted({0, count, *(starts - where[0]).tolist()})
        return Sample(span.ids[:-1], span.ids[1:], mask, np.diff(edges).tolist())


@dataclass(eq=False)
class WholeDocuments(SampleSet):
    """Each sample holds one or more documents, as `packing` has arranged them."""

    store: TokenStore
    pieces: Ids | FileArray
    """The start and the stop of each piece of a document, one after another."""
    ends: Ids | FileArray
    """How many pieces there are up to the end of each sample."""
    shift: int

    def __len__(self) -> int:
        return len(self.ends)

    def read(self, indices: Ids, turns: Ids) -> list[Sample]:
        rows = [self.ranges(index) for index in indices.tolist()]
        spans = iter(self.store.read(list(itertools.chain(*rows))))
        return [_packed(list(itertools.islice(spans, len(row))), self.shift) for row in rows]

    def origins(self, index: int) -> list[str]:
        return [self.store.locate(start) for start, _ in self.ranges(index)]

    def ranges(self, index: int) -> list[Range]:
        first, end = [0, *self.ends[max(index - 1, 0) : index + 1].tolist()][-2:]
        edges = self.pieces[2 * first : 2 * end].tolist()
        return list(zip(edges[::2], edges[1::2], strict=True))


def _packed(spans: list[TokenSpan], shift: int) -> Sample:
    labels = concatenate([span.cut(shift, None) for span in spans])
    lengths = [len(span.ids) - shift for span in spans]
    tokens = np.concatenate([span.ids[:n] for span, n in zip(spans, lengths, strict=True)])
    return Sample(tokens, labels.ids, labels.trained, lengths)
