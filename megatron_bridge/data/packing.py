"""Arranges whole documents in samples. The result grows with the data, and not with the run."""

import bisect
import functools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from megatron_bridge.data.cache import Cache, Job
from megatron_bridge.data.order import Ids
from megatron_bridge.data.samples import WholeDocuments
from megatron_bridge.data.stores.base import Range, TokenStore, kept_open

# Documents share a sample only within a stretch of this many samples, which bounds the memory.
_SAMPLES_AT_ONCE = 4096
_log = logging.getLogger(__name__)


def arrange_in_memory(store: TokenStore, seq_length: int, packing: bool) -> WholeDocuments:
    rows = [row for rows in _arrange(store, (0, store.length), seq_length, packing) for row in rows]
    pieces = np.array([piece for row in rows for piece in row], np.int64)
    ends = np.cumsum([len(row) for row in rows], dtype=np.int64)
    return WholeDocuments(store, lambda: (pieces, ends), len(rows))


def arrange_in_cache(
    store: TokenStore, part: Range, seq_length: int, packing: bool, cache: Cache
) -> WholeDocuments:
    fill = functools.partial(_write, store, part, seq_length, packing)
    (entry,) = cache.entries([Job(["rows", store.version, part, seq_length, packing], fill)])

    def open_files() -> tuple[Ids, Ids]:
        return entry.map("pieces.bin", "<i8").reshape(-1, 2), entry.map("ends.bin", "<i8")

    return WholeDocuments(store, lambda: kept_open(open_files), entry.facts["samples"])


def _write(
    store: TokenStore, part: Range, seq_length: int, packing: bool, folder: Path
) -> dict[str, Any]:
    samples = count = 0
    with (folder / "pieces.bin").open("wb") as pieces, (folder / "ends.bin").open("wb") as ends:
        for rows in _arrange(store, part, seq_length, packing):
            pieces.write(np.array([piece for row in rows for piece in row], "<i8").tobytes())
            sizes = [len(row) for row in rows]
            ends.write((count + np.cumsum(sizes)).astype("<i8").tobytes())
            samples, count = samples + len(rows), count + sum(sizes)
    return {"samples": samples}


def _arrange(
    store: TokenStore, part: Range, seq_length: int, packing: bool
) -> Iterator[list[list[Range]]]:
    for pieces in _pieces(store, part, seq_length):
        yield _best_fit(pieces, seq_length) if packing else [[piece] for piece in pieces]


def _pieces(store: TokenStore, part: Range, seq_length: int) -> Iterator[list[Range]]:
    """A document of n tokens fills n - 1 places. A longer one than fits goes on in a next piece."""
    (begun, stop), stretch = part, _SAMPLES_AT_ONCE * seq_length
    for first in range(begun, stop, stretch):
        end, pieces = min(first + stretch, stop), []
        ends = store.document_starts(first, min(end + 1, stop)).tolist() + [stop] * (end == stop)
        for ended in ends:
            starts = range(begun, ended - 1, seq_length)
            pieces += [(start, min(start + seq_length + 1, ended)) for start in starts]
            begun = ended
        while begun + seq_length < end:
            pieces.append((begun, begun + seq_length + 1))
            begun += seq_length
        yield pieces


def _best_fit(pieces: list[Range], seq_length: int) -> list[list[Range]]:
    """Longest first, each into the fullest sample that still has room."""
    rows: list[list[Range]] = []
    rooms: list[tuple[int, int]] = []
    for start, stop in sorted(pieces, key=lambda piece: piece[0] - piece[1]):
        need = stop - start - 1
        if (fitting := bisect.bisect_left(rooms, (need, 0))) < len(rooms):
            room, row = rooms.pop(fitting)
        else:
            room, row = seq_length, len(rows)
            rows.append([])
        rows[row].append((start, stop))
        if room > need:
            bisect.insort(rooms, (room - need, row))
    return rows
