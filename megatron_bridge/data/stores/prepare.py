"""Tokenises a source into the cache, on several cores and in bounded memory."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_bridge.data.cache import Cache, Job
from megatron_bridge.data.formats.base import Record, Shard, rough_size
from megatron_bridge.data.records.encoding import Encoder
from megatron_bridge.data.stores.base import TokenStore, join
from megatron_bridge.data.stores.prepared import Block, CachedTokens, write_tokens
from megatron_bridge.data.stores.progress_bar import ProgressBar
from megatron_bridge.data.workers import Workers
from megatron_bridge.seeds import derive_seed

# An entry of the cache holds whole files, about this much of them. So ranks share the work of a
# large source, an interrupted job keeps most of its own, and a changed file costs little.
_ENTRY_BYTES = 1 << 28
_BATCH_CHARACTERS = 1 << 19

_Batch = tuple[list[Record], bool]


@dataclass(frozen=True)
class Preparer:
    encoder: Encoder
    vocab_size: int
    cache: Cache
    workers: int

    def tokens(self, name: str, shards: Sequence[Shard], max_records: int | None) -> TokenStore:
        groups = [list(shards)] if max_records else list(_groups(shards))
        with closing(ProgressBar(name, sum(shard.size for shard in shards))) as bar:
            jobs = [
                Job(
                    ["tokens", [s.version for s in group], self.encoder.fingerprint, max_records],
                    functools.partial(self._fill, group, max_records, bar),
                )
                for group in groups
            ]
            return join([CachedTokens(entry) for entry in self.cache.entries(jobs)])

    def _fill(
        self, shards: list[Shard], max_records: int | None, bar: ProgressBar, folder: Path
    ) -> dict[str, Any]:
        batches = _batches(_first(max_records, bar.records(shards)))
        first = list(itertools.islice(batches, 3))
        with ExitStack() as stack:
            batches = itertools.chain(first, batches)
            blocks: Iterable[Block] = map(self._encode, batches)
            if self.workers > 1 and len(first) == 3:  # a small file is done before forks would be
                workers = stack.enter_context(closing(Workers(self._encode, self.workers)))
                blocks = workers.map(batches)
            return write_tokens(bar.counting(blocks), self.vocab_size, folder)

    def _encode(self, batch: _Batch) -> Block:
        records, continues = batch
        return Block(self.encoder.encode(records, continues), continues)


def _groups(shards: Sequence[Shard]) -> Iterator[list[Shard]]:
    """Whether a file ends a group depends on it alone, so a new file changes only its own."""
    group: list[Shard] = []
    is_large = sum(shard.size for shard in shards) > _ENTRY_BYTES
    for shard in shards:
        group.append(shard)
        if is_large and derive_seed(shard.name) % _ENTRY_BYTES < shard.size:
            yield group
            group = []
    if group:
        yield group


def _first(count: int | None, records: Iterable[Record]) -> Iterator[Record]:
    documents = 0
    for record in records:
        yield record
        if (documents := documents + record.ends_document) == count:
            return


def _batches(records: Iterable[Record]) -> Iterator[_Batch]:
    """Each with whether it continues a document."""
    batch: list[Record] = []
    size, continues = 0, False
    for record in records:
        batch.append(record)
        if (size := size + rough_size(record.content)) >= _BATCH_CHARACTERS:
            yield batch, continues
            batch, size, continues = [], 0, not record.ends_document
    if batch:
        yield batch, continues
