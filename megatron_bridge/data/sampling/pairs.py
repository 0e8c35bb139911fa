"""Preference pairs as samples, from a store whose documents are chosen and rejected in turn."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megatron_bridge.data.cache import Cache, CacheJob
from megatron_bridge.data.files import FileArray
from megatron_bridge.data.order import Ids
from megatron_bridge.data.sampling.packing import PackingRules
from megatron_bridge.data.sampling.samples import Sample, SampleSet
from megatron_bridge.data.stores.base import Range, TokenSpan, TokenStore

_PAIRS_AT_ONCE = 1024


class PairCounts(NamedTuple):
    too_long: int
    """These are truncated or dropped, as `data.too_long` says."""
    untrained: int
    """These are dropped, since an answer has no trained token or both are the same."""


@dataclass(eq=False)
class PairSamples(SampleSet):
    store: TokenStore
    edges: Ids | FileArray
    """For each pair in turn: the starts of its chosen and its rejected document, and its end."""
    seq_length: int

    def __len__(self) -> int:
        return len(self.edges) // 3

    def read(self, indices: Ids, turns: Ids) -> list[Sample]:
        edges = [self.edges[3 * index : 3 * index + 3].tolist() for index in indices.tolist()]
        rows = list(map(_row, self.store.read(_ranges(edges, self.seq_length))))
        pairs = zip(rows[::2], rows[1::2], strict=True)
        return [chosen._replace(rejected=rejected) for chosen, rejected in pairs]

    def origins(self, index: int) -> list[str]:
        return [self.store.locate(self.edges.item(3 * index))]

    def ranges(self, index: int) -> list[Range]:
        return [(self.edges.item(3 * index), self.edges.item(3 * index + 2))]


def document_edges(store: TokenStore) -> Ids:
    """Each document's start, and then the end. Pair `i` is documents `2 * i` and `2 * i + 1`."""
    if not store.length:
        return np.zeros(1, np.int64)
    return np.concatenate([[0], store.document_starts(0, store.length), [store.length]])


def pairs_in_memory(store: TokenStore, rules: PackingRules) -> tuple[PairSamples, PairCounts]:
    kept, counts = _fitting(store, document_edges(store), rules)
    return PairSamples(store, kept, rules.seq_length), counts


def pairs_in_cache(
    store: TokenStore, edges: Ids, rules: PackingRules, cache: Cache
) -> tuple[PairSamples, PairCounts]:
    """The pairs within `edges`, a stretch of `document_edges`."""
    fill = functools.partial(_write, store, edges, rules)
    key = ["pairs", store.version, edges[[0, -1]].tolist(), rules.seq_length, rules.too_long]
    job = CacheJob(key, fill=fill, refill=fill, looks_whole=lambda _: False, basis=store.digest)
    (entry,) = cache.entries([job])
    counts = PairCounts(*(entry.metadata[name] for name in PairCounts._fields))
    return PairSamples(store, entry.array("edges.bin", "<i8"), rules.seq_length), counts


def _write(store: TokenStore, edges: Ids, rules: PackingRules, folder: Path) -> dict[str, Any]:
    kept, counts = _fitting(store, edges, rules)
    (folder / "edges.bin").write_bytes(kept.astype("<i8").tobytes())
    return counts._asdict()


def _fitting(store: TokenStore, edges: Ids, rules: PackingRules) -> tuple[Ids, PairCounts]:
    pairs = np.stack([edges[:-1:2], edges[1::2], edges[2::2]], axis=1)
    is_long = (np.diff(pairs) > rules.seq_length + 1).any(1)
    if rules.too_long == "drop":
        pairs = pairs[~is_long]
    is_kept = np.fromiter(_can_be_compared(store, pairs, rules.seq_length), bool)
    return pairs[is_kept].reshape(-1), PairCounts(int(is_long.sum()), int((~is_kept).sum()))


def _can_be_compared(store: TokenStore, pairs: Ids, seq_length: int) -> Iterator[bool]:
    for first in range(0, len(pairs), _PAIRS_AT_ONCE):
        spans = store.read(_ranges(pairs[first : first + _PAIRS_AT_ONCE].tolist(), seq_length))
        for both in zip(spans[::2], spans[1::2], strict=True):
            has_answers = all(each.trained is None or each.trained[1:].any() for each in both)
            yield has_answers and not np.array_equal(both[0].ids, both[1].ids)


def _ranges(pairs: list[list[int]], seq_length: int) -> list[Range]:
    whole = (each for start, middle, stop in pairs for each in ((start, middle), (middle, stop)))
    return [(start, min(stop, start + seq_length + 1)) for start, stop in whole]


def _row(span: TokenSpan) -> Sample:
    labels = span.cut(1, None)
    return Sample(span.ids[:-1], labels.ids, labels.trained, [len(labels.ids)])
