"""Sequence packing: places whole documents in samples, once for the data and not per epoch."""

import bisect
import functools
import itertools
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megatron_bridge.config.sections.data import TooLong
from megatron_bridge.data.cache import Cache, CacheJob, EntryFiles
from megatron_bridge.data.sampling.samples import WholeDocuments
from megatron_bridge.data.stores.base import Range, TokenStore

# Documents are packed in groups of about this many samples, which bounds the memory.
_SAMPLES_AT_ONCE = 4096
_SECONDS_BETWEEN_LINES = 30.0
_log = logging.getLogger(__name__)


class PackingRules(NamedTuple):
    seq_length: int
    packing: bool
    too_long: TooLong | None
    shift: int = 1
    """How far a label lies after its token: 0 for an encoder."""

    def keeps_documents_whole(self, store: TokenStore, setting: bool | None) -> bool:
        """`data.whole_documents`, or what the packing and the source imply."""
        return (self.packing or store.prefers_whole_documents) if setting is None else setting

    def with_defaults_for(self, store: TokenStore) -> "PackingRules":
        """Chats are truncated, since a chat's later pieces would be answers without questions."""
        return self._replace(too_long=self.too_long or ("truncate" if store.has_mask else "divide"))


def arrange_in_memory(store: TokenStore, rules: PackingRules) -> WholeDocuments:
    stretches = _arrange(store, (0, store.length), rules.with_defaults_for(store))
    rows = [row for rows, _ in stretches for row in rows]
    pieces = np.array([piece for row in rows for piece in row], np.int64).reshape(-1)
    ends = np.cumsum([len(row) for row in rows], dtype=np.int64)
    return WholeDocuments(store, pieces, ends, rules.shift)


def arrange_in_cache(
    store: TokenStore, part: Range, rules: PackingRules, cache: Cache
) -> tuple[WholeDocuments, int]:
    """The samples, and how many documents are too long for one. `rules.too_long` must be set."""
    fill = functools.partial(_write, store, part, rules)
    job = CacheJob(
        ["rows", store.version, part, rules],
        fill=fill,
        refill=fill,
        looks_whole=functools.partial(_is_arranged, store, part, rules),
        basis=store.digest,
    )
    (entry,) = cache.entries([job])
    pieces, ends = entry.array("pieces.bin", "<i8"), entry.array("ends.bin", "<i8")
    return WholeDocuments(store, pieces, ends, rules.shift), entry.metadata["long_documents"]


def _is_arranged(store: TokenStore, part: Range, rules: PackingRules, files: EntryFiles) -> bool:
    """Arranges the documents again, to compare with an entry that has no checksums."""
    pieces, ends = files.array("pieces.bin", "<i8"), files.array("ends.bin", "<i8")
    samples = count = long_documents = 0
    for rows, long in _arrange(store, part, rules):
        edges = [edge for row in rows for piece in row for edge in piece]
        totals = list(itertools.accumulate(map(len, rows), initial=count))
        stored = pieces[2 * count : 2 * totals[-1]], ends[samples : samples + len(rows)]
        if [each.tolist() for each in stored] != [edges, totals[1:]]:
            return False
        samples, count, long_documents = samples + len(rows), totals[-1], long_documents + long
    return (samples, long_documents) == (len(ends), files.index["long_documents"])


def _write(store: TokenStore, part: Range, rules: PackingRules, folder: Path) -> dict[str, Any]:
    samples = count = long_documents = 0
    last_line = time.monotonic()
    with (folder / "pieces.bin").open("wb") as pieces, (folder / "ends.bin").open("wb") as ends:
        for rows, long in _arrange(store, part, rules):
            pieces.write(np.array([piece for row in rows for piece in row], "<i8").tobytes())
            sizes = [len(row) for row in rows]
            ends.write((count + np.cumsum(sizes)).astype("<i8").tobytes())
            samples += len(rows)
            count += sum(sizes)
            long_documents += long
            if rows and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                done = (rows[0][0][0] - part[0]) / (part[1] - part[0])
                _log.info("Arranging whole documents in samples: %.0f%%", 100 * done)
    return {"samples": samples, "long_documents": long_documents}


def _arrange(
    store: TokenStore, part: Range, rules: PackingRules
) -> Iterator[tuple[list[list[Range]], int]]:
    begun, stop = part
    length = rules.seq_length
    for first in range(begun, stop, _SAMPLES_AT_ONCE * length):
        end = min(first + _SAMPLES_AT_ONCE * length, stop)
        ends = store.document_starts(first, min(end + 1, stop)).tolist()
        if end == stop:
            ends.append(stop)
        pieces, long = [], 0
        for ended in ends:
            if ended - begun - rules.shift > length:
                long += 1
            pieces += _pieces(begun, ended, rules)
            begun = ended
        rows = _best_fit(pieces, length, rules.shift) if rules.packing else [[p] for p in pieces]
        yield rows, long


def _pieces(begun: int, ended: int, rules: PackingRules) -> list[Range]:
    """A document of n tokens fills n - shift places, so shifted pieces share a token."""
    length, shift = rules.seq_length, rules.shift
    starts = range(begun, ended - shift, length)
    if len(starts) > 1 and rules.too_long != "divide":
        starts = range(0) if rules.too_long == "drop" else starts[:1]
    elif len(starts) > 1 and not shift:  # equal pieces, since a short last one would lack context
        edges = [begun + (ended - begun) * n // len(starts) for n in range(len(starts) + 1)]
        return list(itertools.pairwise(edges))
    return [(start, min(start + length + shift, ended)) for start in starts]


def _best_fit(pieces: list[Range], seq_length: int, shift: int) -> list[list[Range]]:
    """Best-fit decreasing: the longest piece first, into the fullest sample that has room."""
    rows: list[list[Range]] = []
    rooms: list[tuple[int, int]] = []
    for start, stop in sorted(pieces, key=lambda piece: piece[0] - piece[1]):
        need = stop - start - shift
        if (fitting := bisect.bisect_left(rooms, (need, 0))) < len(rooms):
            room, row = rooms.pop(fitting)
        else:
            room, row = seq_length, len(rows)
            rows.append([])
        rows[row].append((start, stop))
        if room > need:
            bisect.insort(rooms, (room - need, row))
    return rows
