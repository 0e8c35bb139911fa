"""Arranges whole documents in samples. The result grows with the data, and not with the run."""

import bisect
import functools
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megatron_bridge.config.data import TooLong
from megatron_bridge.data.cache import Cache, Job
from megatron_bridge.data.order import Ids
from megatron_bridge.data.samples import WholeDocuments
from megatron_bridge.data.stores.base import Range, TokenStore, kept_open

# Documents share a sample only within a stretch of this many samples, which bounds the memory.
_SAMPLES_AT_ONCE = 4096
_SECONDS_BETWEEN_LINES = 30.0
_log = logging.getLogger(__name__)


def keeps_documents_whole(store: TokenStore, setting: bool | None, packing: bool) -> bool:
    """`data.whole_documents`, or what the packing and the source imply."""
    return (packing or store.prefers_whole_documents) if setting is None else setting


class Rules(NamedTuple):
    seq_length: int
    packing: bool
    too_long: TooLong | None

    def for_(self, store: TokenStore) -> "Rules":
        """The rest of a chat would teach answers without their questions."""
        return self._replace(too_long=self.too_long or ("truncate" if store.has_mask else "divide"))


def arrange_in_memory(store: TokenStore, rules: Rules) -> WholeDocuments:
    stretches = _arrange(store, (0, store.length), rules.for_(store))
    rows = [row for rows, _ in stretches for row in rows]
    pieces = np.array([piece for row in rows for piece in row], np.int64)
    ends = np.cumsum([len(row) for row in rows], dtype=np.int64)
    return WholeDocuments(store, lambda: (pieces, ends), len(rows))


def arrange_in_cache(
    store: TokenStore, part: Range, rules: Rules, cache: Cache
) -> tuple[WholeDocuments, int]:
    """With the number of documents that are longer than a sample."""
    rules = rules.for_(store)
    fill = functools.partial(_write, store, part, rules)
    (entry,) = cache.entries([Job(["rows", store.version, part, rules], fill)])

    def open_files() -> tuple[Ids, Ids]:
        return entry.map("pieces.bin", "<i8").reshape(-1, 2), entry.map("ends.bin", "<i8")

    samples = WholeDocuments(store, lambda: kept_open(open_files), entry.facts["samples"])
    return samples, entry.facts["long_documents"]


def _write(store: TokenStore, part: Range, rules: Rules, folder: Path) -> dict[str, Any]:
    samples = count = long_documents = 0
    last_line = time.monotonic()
    with (folder / "pieces.bin").open("wb") as pieces, (folder / "ends.bin").open("wb") as ends:
        for rows, long in _arrange(store, part, rules):
            pieces.write(np.array([piece for row in rows for piece in row], "<i8").tobytes())
            sizes = [len(row) for row in rows]
            ends.write((count + np.cumsum(sizes)).astype("<i8").tobytes())
            samples, count = samples + len(rows), count + sum(sizes)
            long_documents += long
            if rows and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                last_line, done = time.monotonic(), (rows[0][0][0] - part[0]) / (part[1] - part[0])
                _log.info("Arranging whole documents in samples: %.0f%%", 100 * done)
    return {"samples": samples, "long_documents": long_documents}


def _arrange(
    store: TokenStore, part: Range, rules: Rules
) -> Iterator[tuple[list[list[Range]], int]]:
    """A document of n tokens fills n - 1 places, so the pieces of a long one share a token."""
    (begun, stop), length = part, rules.seq_length
    for first in range(begun, stop, _SAMPLES_AT_ONCE * length):
        end, pieces, long = min(first + _SAMPLES_AT_ONCE * length, stop), [], 0
        ends = store.document_starts(first, min(end + 1, stop)).tolist() + [stop] * (end == stop)
        for ended in ends:
            starts = range(begun, ended - 1, length)
            if len(starts) > 1:
                long += 1
                starts = (
                    starts if rules.too_long == "divide" else starts[: rules.too_long != "drop"]
                )
            pieces += [(start, min(start + length + 1, ended)) for start in starts]
            begun = ended
        yield _best_fit(pieces, length) if rules.packing else [[each] for each in pieces], long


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
