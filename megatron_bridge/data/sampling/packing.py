"""Arranges documents in samples, once and not per epoch, and drops rows with nothing to train."""

import bisect
import functools
import itertools
import logging
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megatron_bridge.config.sections.data import TooLong
from megatron_bridge.data.cache import Cache, CacheJob, EntryFiles
from megatron_bridge.data.sampling.samples import WholeDocuments, Windows
from megatron_bridge.data.stores.base import Range, TokenStore

# Documents are packed in groups of about this many samples, which bounds the memory.
_SAMPLES_AT_ONCE = 4096
_ROWS_PER_READ = 64
_SECONDS_BETWEEN_LINES = 30.0
_log = logging.getLogger(__name__)


class PackingRules(NamedTuple):
    seq_length: int
    packing: bool
    too_long: TooLong | None
    shift: int = 1
    """How far a label lies after its token: 0 for an encoder."""
    drops_untrained: bool = True

    def keeps_documents_whole(self, store: TokenStore, setting: bool | None) -> bool:
        """`data.whole_documents`, or what the packing and the source imply."""
        return (self.packing or store.prefers_whole_documents) if setting is None else setting

    def with_defaults_for(self, store: TokenStore) -> "PackingRules":
        """Chats are truncated, since a chat's later pieces would be answers without questions."""
        return self._replace(too_long=self.too_long or ("truncate" if store.has_mask else "divide"))


class Counts(NamedTuple):
    long_documents: int
    untrained: int
    """The documents, or pieces of them, that were dropped because they have nothing to train."""


def cut_in_memory(
    store: TokenStore, rules: PackingRules, whole_documents: bool | None
) -> tuple[Windows | WholeDocuments, int]:
    """All of a store as samples, and the number of rows that were dropped as untrained."""
    if rules.keeps_documents_whole(store, whole_documents):
        samples, counts = arrange_in_memory(store, rules)
        return samples, counts.untrained
    windows = Windows(store, (0, store.length), rules.seq_length, rules.packing, keep_rest=True)
    if not (rules.drops_untrained and store.has_mask):
        return windows, 0
    kept = np.fromiter(_trained_windows(windows), np.int64)
    return replace(windows, kept=kept), len(windows) - len(kept)


def windows_in_cache(
    store: TokenStore, part: Range, rules: PackingRules, cache: Cache
) -> tuple[Windows, Counts]:
    windows = Windows(store, part, rules.seq_length, rules.packing)
    if not (rules.drops_untrained and store.has_mask):
        return windows, Counts(0, 0)

    def fill(folder: Path) -> dict[str, Any]:
        (folder / "kept.bin").write_bytes(np.fromiter(_trained_windows(windows), "<i8").tobytes())
        return {}

    key = ["windows", store.version, part, rules.seq_length, rules.packing]
    job = CacheJob(key, fill=fill, refill=fill, looks_whole=lambda _: False, basis=store.digest)
    kept = cache.entries([job])[0].array("kept.bin", "<i8")
    return replace(windows, kept=kept), Counts(0, len(windows) - len(kept))


def _trained_windows(windows: Windows) -> Iterator[int]:
    for first in range(0, len(windows), _ROWS_PER_READ):
        indices = np.arange(first, min(first + _ROWS_PER_READ, len(windows)))
        for index, sample in enumerate(windows.read(indices, indices), first):
            if sample.loss_mask is None or sample.loss_mask.any():
                yield index


def arrange_in_memory(store: TokenStore, rules: PackingRules) -> tuple[WholeDocuments, Counts]:
    stretches = list(_arrange(store, (0, store.length), rules.with_defaults_for(store)))
    rows = [row for rows, _ in stretches for row in rows]
    pieces = np.array([piece for row in rows for piece in row], np.int64).reshape(-1)
    ends = np.cumsum([len(row) for row in rows], dtype=np.int64)
    counts = Counts(*(sum(each[n] for _, each in stretches) for n in (0, 1)))
    return WholeDocuments(store, pieces, ends, rules.shift), counts


def arrange_in_cache(
    store: TokenStore, part: Range, rules: PackingRules, cache: Cache
) -> tuple[WholeDocuments, Counts]:
    """`rules.too_long` must be set."""
    fill = functools.partial(_write, store, part, rules)
    job = CacheJob(
        ["rows", store.version, part, rules[:4]],  # a store with a mask has one rule of dropping
        fill=fill,
        refill=fill,
        looks_whole=functools.partial(_is_arranged, store, part, rules),
        basis=store.digest,
    )
    (entry,) = cache.entries([job])
    pieces, ends = entry.array("pieces.bin", "<i8"), entry.array("ends.bin", "<i8")
    counts = Counts(*(entry.metadata.get(name, 0) for name in Counts._fields))
    return WholeDocuments(store, pieces, ends, rules.shift), counts


def _is_arranged(store: TokenStore, part: Range, rules: PackingRules, files: EntryFiles) -> bool:
    """Arranges the documents again, to compare with an entry that has no checksums."""
    pieces, ends = files.array("pieces.bin", "<i8"), files.array("ends.bin", "<i8")
    samples = count = long_documents = 0
    for rows, (long, _) in _arrange(store, part, rules):
        edges = [edge for row in rows for piece in row for edge in piece]
        totals = list(itertools.accumulate(map(len, rows), initial=count))
        stored = pieces[2 * count : 2 * totals[-1]], ends[samples : samples + len(rows)]
        if [each.tolist() for each in stored] != [edges, totals[1:]]:
            return False
        samples, count, long_documents = samples + len(rows), totals[-1], long_documents + long
    return (samples, long_documents) == (len(ends), files.index["long_documents"])


def _write(store: TokenStore, part: Range, rules: PackingRules, folder: Path) -> dict[str, Any]:
    samples = count = long_documents = untrained = 0
    last_line = time.monotonic()
    with (folder / "pieces.bin").open("wb") as pieces, (folder / "ends.bin").open("wb") as ends:
        for rows, counts in _arrange(store, part, rules):
            pieces.write(np.array([piece for row in rows for piece in row], "<i8").tobytes())
            sizes = [len(row) for row in rows]
            ends.write((count + np.cumsum(sizes)).astype("<i8").tobytes())
            samples += len(rows)
            count += sum(sizes)
            long_documents += counts.long_documents
            untrained += counts.untrained
            if rows and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                done = (rows[0][0][0] - part[0]) / (part[1] - part[0])
                _log.info("Arranging whole documents in samples: %.0f%%", 100 * done)
    return {"samples": samples, "long_documents": long_documents, "untrained": untrained}


def _arrange(
    store: TokenStore, part: Range, rules: PackingRules
) -> Iterator[tuple[list[list[Range]], Counts]]:
    begun, stop = part
    length = rules.seq_length
    for first in range(begun, stop, _SAMPLES_AT_ONCE * length):
        end = min(first + _SAMPLES_AT_ONCE * length, stop)
        ends = store.document_starts(first, min(end + 1, stop)).tolist()
        if end == stop:
            ends.append(stop)
        pieces, long, untrained = [], 0, 0
        for ended in ends:
            if ended - begun - rules.shift > length:
                long += 1
            if store.has_mask and ended - begun == rules.shift:
                untrained += rules.drops_untrained  # it has no label, and so gives no piece
            pieces += _pieces(begun, ended, rules)
            begun = ended
        if store.has_mask and rules.drops_untrained:
            kept = list(_trained_pieces(store, pieces, rules.shift))
            pieces, untrained = kept, untrained + len(pieces) - len(kept)
        rows = _best_fit(pieces, length, rules.shift) if rules.packing else [[p] for p in pieces]
        yield rows, Counts(long, untrained)


def _trained_pieces(store: TokenStore, pieces: list[Range], shift: int) -> Iterator[Range]:
    for first in range(0, len(pieces), _ROWS_PER_READ):
        some = pieces[first : first + _ROWS_PER_READ]
        for piece, span in zip(some, store.read(some), strict=True):
            if span.trained is None or span.trained[shift:].any():
                yield piece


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
