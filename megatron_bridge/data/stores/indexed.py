"""Reads and writes Megatron's indexed datasets (.bin and .idx) with Megatron-Core's classes."""

import importlib
import struct
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray

from megatron_bridge.data.files import SourceFile
from megatron_bridge.data.order import Ids
from megatron_bridge.data.stores.base import PretokenizedStore, Range, TokenStore
from megatron_bridge.errors import InputError

importlib.import_module("megatron_bridge.engine")  # which imports Megatron without its warnings

from megatron.core.datasets.indexed_dataset import (  # noqa: E402
    DType,
    IndexedDataset,
    IndexedDatasetBuilder,
)

_LONGEST_SEQUENCE = 1 << 30
_HEADER_BYTES = 34


class IndexedTokens(PretokenizedStore):
    """Megatron's reader checks the index. It maps the files, so it is not kept to read them."""

    def __init__(self, path: Path, vocab_size: int) -> None:
        self._idx, self._bin = path.with_suffix(".idx"), path.with_suffix(".bin")
        if not (self._idx.exists() and self._bin.exists()):
            raise InputError(
                f"Megatron reads only .bin and .idx in lower case. Rename {path}'s pair."
            )
        index_file, self._file = SourceFile(self._idx), SourceFile(self._bin)
        dataset = self._open()
        self._dtype = np.dtype(dataset.index.dtype)
        if self._dtype.kind not in "iu":
            raise InputError(f"{self._bin} holds {self._dtype} values. Give token ids.")
        count = len(dataset)
        lengths = index_file.array("<i4", _HEADER_BYTES, count)
        self._pointers = index_file.array("<i8", _HEADER_BYTES + 4 * count, count)
        self._documents = index_file.array(
            "<i8", _HEADER_BYTES + 12 * count, len(dataset.document_indices)
        )
        length = 0
        if count:
            last = self._pointers.item(count - 1) // self._dtype.itemsize
            length = last + lengths.item(count - 1)
        if (stored := self._file.size // self._dtype.itemsize) != length:
            fault = (
                f"ends in document {self._document_at(stored)}" if stored < length else "is long"
            )
            raise InputError(
                f"{self._bin} {fault}: it holds {stored:,} tokens, and {self._idx.name} "
                f"describes {length:,}. Copy both files again."
            )
        super().__init__(length, vocab_size, [index_file, self._file])

    def document_starts(self, start: int, stop: int, ids: NDArray[Any] | None = None) -> Ids:
        sequences = self._documents[self._document_at(start) : self._document_at(stop - 1)]
        if not len(sequences):
            return sequences
        pointers = self._pointers[sequences[0] : sequences[-1] + 1][sequences - sequences[0]]
        return np.unique(pointers // self._dtype.itemsize)

    def locate(self, offset: int) -> str:
        return f"{self._bin}, document {self._document_at(offset)}"

    def _read(self, ranges: Sequence[Range]) -> list[NDArray[Any]]:
        return self._file.read_items(self._dtype, 0, ranges)

    def _document_at(self, offset: int) -> int:
        """Counted from 1."""
        sequence = self._pointers.searchsorted(offset * self._dtype.itemsize, "right") - 1
        return self._documents.searchsorted(sequence, "right")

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
