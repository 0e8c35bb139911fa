"""Reads and writes Megatron's indexed datasets (.bin and .idx) with Megatron-Core's classes."""

import bisect
import importlib
import struct
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray

from megatron_bridge.data.order import Ids
from megatron_bridge.data.stores.base import PretokenizedStore, Range, TokenStore, kept_open
from megatron_bridge.errors import InputError

importlib.import_module("megatron_bridge.engine")  # which imports Megatron without its warnings

from megatron.core.datasets.indexed_dataset import (  # noqa: E402
    DType,
    IndexedDataset,
    IndexedDatasetBuilder,
)

_LONGEST_SEQUENCE = 1 << 30


class IndexedTokens(PretokenizedStore):
    """Returns only copies, because Megatron unmaps its files when its reader is freed."""

    def __init__(self, path: Path, vocab_size: int) -> None:
        self._idx, self._bin = path.with_suffix(".idx"), path.with_suffix(".bin")
        if not (self._idx.exists() and self._bin.exists()):
            raise InputError(
                f"Megatron reads only .bin and .idx in lower case. Rename {path}'s pair."
            )
        index = kept_open(self._open).index
        self._dtype = np.dtype(index.dtype)
        if self._dtype.kind not in "iu":
            raise InputError(f"{self._bin} holds {self._dtype} values. Give token ids.")
        length = 0
        if len(index):
            last = int(index.sequence_pointers[-1]) // self._dtype.itemsize
            length = last + int(index.sequence_lengths[-1])
        if (stored := self._bin.stat().st_size // self._dtype.itemsize) != length:
            fault = (
                f"ends in document {self._document_at(stored)}" if stored < length else "is long"
            )
            raise InputError(
                f"{self._bin} {fault}: it holds {stored:,} tokens, and {self._idx.name} "
                f"describes {length:,}. Copy both files again."
            )
        super().__init__(length, vocab_size, [self._idx, self._bin])

    def document_starts(self, start: int, stop: int, ids: NDArray[Any] | None = None) -> Ids:
        dataset = kept_open(self._open)
        first, end = self._document_at(start), self._document_at(stop - 1)
        pointers = dataset.index.sequence_pointers[dataset.document_indices[first:end]]
        return np.unique(pointers // self._dtype.itemsize)

    def locate(self, offset: int) -> str:
        return f"{self._bin}, document {self._document_at(offset)}"

    def _read(self, ranges: Sequence[Range]) -> list[NDArray[Any]]:
        reader = kept_open(self._open).bin_reader
        size = self._dtype.itemsize
        return [reader.read(self._dtype, b - a, a * size).copy() for a, b in ranges]

    def _document_at(self, offset: int) -> int:
        """Counted from 1. The index is not aligned, so NumPy's search would copy all of it."""
        dataset = kept_open(self._open)
        pointer = offset * self._dtype.itemsize
        sequence = bisect.bisect_right(dataset.index.sequence_pointers, pointer) - 1
        return bisect.bisect_right(dataset.document_indices, sequence)

    def _open(self) -> Any:
        # The destructors of Megatron's readers raise an error if their constructors failed.
        with patch.object(sys, "unraisablehook", lambda _: None):
            try:
                return IndexedDataset(str(self._idx.with_suffix("")))
            except (AssertionError, OSError, ValueError, struct.error) as error:
                cause = str(error) or "its counts disagree"
        raise InputError(
            f"{self._idx} and {self._bin.name} are not a whole Megatron dataset ({cause}). "
            "Copy both files again."
        )


def write_indexed(store: TokenStore, prefix: Path, vocab_size: int) -> None:
    """Each document is one sequence, unless its length would overflow the index."""
    partial = {kind: Path(f"{prefix}.{kind}.partial") for kind in ("bin", "idx")}
    builder = IndexedDatasetBuilder(str(partial["bin"]), DType.optimal_dtype(vocab_size))
    try:
        lengths: list[int] = []
        for start, span in store.scan():
            if span.trained is not None:
                raise InputError(
                    f"{store.locate(start)}: Megatron's format cannot say which tokens of a chat "
                    "are answers. Train on this source as it is."
                )
            starts = store.document_starts(max(start - 1, 0), start + len(span.ids)) - start
            for number, part in enumerate(np.split(span.ids, starts)):
                if number:
                    _end_document(builder, lengths)
                builder.data_file.write(part.astype(builder.dtype).tobytes())
                if lengths and lengths[-1] < _LONGEST_SEQUENCE:
                    lengths[-1] += len(part)
                else:
                    lengths.append(len(part))
        _end_document(builder, lengths)
        builder.finalize(str(partial["idx"]))
        for kind, path in partial.items():
            path.replace(f"{prefix}.{kind}")
    finally:
        builder.data_file.close()
        for path in partial.values():
            path.unlink(missing_ok=True)


def _end_document(builder: Any, lengths: list[int]) -> None:
    """Add only the index entry. The tokens were written in parts, as they may not fit in memory."""
    builder.add_document(np.empty(0, builder.dtype), lengths)
    lengths.clear()
