"""Pre-tokenised NumPy and Zarr arrays: one long row of token ids, or one row per document."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatron_bridge.data.files import SourceFile, kept_open
from megatron_bridge.data.order import Ids
from megatron_bridge.data.stores.base import PretokenizedStore, Range
from megatron_bridge.data.stores.zarr_chunks import ZarrFolder
from megatron_bridge.errors import InputError, install_command


class _ArrayTokens(PretokenizedStore):
    """In one long row, a document ends with the tokenizer's `end` token."""

    def __init__(self, file: SourceFile, array: Any, vocab_size: int, end: int | None) -> None:
        if array.ndim not in (1, 2) or np.dtype(array.dtype).kind not in "iu":
            raise InputError(
                f"{file.path} holds {array.dtype} values in the shape {array.shape}. "
                "Give whole numbers: one long row of token ids, or a row a document."
            )
        self._path, self._end = file.path, end
        self._width = array.shape[1] if array.ndim == 2 else None
        self.prefers_whole_documents = self._width is not None
        super().__init__(math.prod(array.shape), vocab_size, [file])

    def document_starts(self, start: int, stop: int, ids: NDArray[Any] | None = None) -> Ids:
        if self._width is not None:
            return np.arange((start // self._width + 1) * self._width, stop, self._width)
        ids = self._read([(start, stop)])[0] if ids is None else ids
        return start + 1 + np.flatnonzero(ids[:-1] == self._end)

    def locate(self, offset: int) -> str:
        if self._width is None:
            return f"{self._path}, index {offset}"
        return f"{self._path}, row {offset // self._width}"

    def _rows(self, start: int, stop: int) -> Range:
        """The range on the array's first axis that holds these tokens."""
        return start // (self._width or 1), -(-stop // (self._width or 1))

    def _trim(self, rows: NDArray[Any], start: int, stop: int) -> NDArray[Any]:
        return np.array(rows.reshape(-1)[start % (self._width or 1) :][: stop - start])


class NumpyTokens(_ArrayTokens):
    def __init__(self, path: Path, vocab_size: int, end: int | None) -> None:
        self._file = SourceFile(path)
        try:
            array = np.lib.format.open_memmap(path, mode="r")  # only its header is read
        except (OSError, ValueError, EOFError) as error:
            raise InputError(
                f"{path} is not a whole NumPy array of numbers ({error}). "
                "Copy it again, or save it with numpy.save."
            ) from None
        self._dtype, self._offset = array.dtype, array.offset
        self._column_length = None if array.flags.c_contiguous else len(array)
        super().__init__(self._file, array, vocab_size, end)

    def _read(self, ranges: Sequence[Range]) -> list[NDArray[Any]]:
        if self._column_length is None:
            return self._items(ranges)
        columns = range(0, self.length, self._column_length)  # the file is in Fortran order
        found = []
        for each in ranges:
            first, end = self._rows(*each)
            rows = np.stack(self._items([(at + first, at + end) for at in columns]), axis=1)
            found.append(self._trim(rows, *each))
        return found

    def _items(self, ranges: Sequence[Range]) -> list[NDArray[Any]]:
        return self._file.read_items(self._dtype, self._offset, ranges)


class ZarrTokens(_ArrayTokens):
    """A read decompresses whole chunks, so each chunk is read once for all of a call's ranges."""

    _TOKENS_AT_ONCE = 1 << 24

    def __init__(self, path: Path, vocab_size: int, end: int | None, field: str) -> None:
        self._path, self._field = path, field
        self._file, self._folder = SourceFile(path), ZarrFolder(path)
        # A folder's array keeps no file open. Opening it again could find another shape.
        self._array = self._open() if path.is_dir() else None
        super().__init__(self._file, self._opened(), vocab_size, end)
        self.version += self.digest + str(self._folder.last_change)

    def _read(self, ranges: Sequence[Range]) -> list[NDArray[Any]]:
        array = self._opened()
        size = array.chunks[0]
        rows = [self._rows(*each) for each in ranges]
        readers: dict[int, list[int]] = defaultdict(list)
        for number, (first, end) in enumerate(rows):
            for chunk in range(first // size, -(-end // size)):
                readers[chunk].append(number)
        parts: list[list[NDArray[Any]]] = [[] for _ in ranges]
        for first, end in self._runs(sorted(readers), size):
            values = self._load(array, first * size, end * size)
            for number in {number for chunk in range(first, end) for number in readers[chunk]}:
                start, stop = (row - first * size for row in rows[number])
                parts[number].append(values[max(start, 0) : stop].copy())
        return [self._trim(np.concatenate(p), *each) for p, each in zip(parts, ranges, strict=True)]

    def _runs(self, chunks: list[int], size: int) -> list[list[int]]:
        """Group adjacent chunks into one read, which Zarr spreads over its threads."""
        longest = self._TOKENS_AT_ONCE // (size * (self._width or 1))
        runs: list[list[int]] = []
        for chunk in chunks:
            if runs and runs[-1][1] == chunk and chunk - runs[-1][0] < longest:
                runs[-1][1] += 1
            else:
                runs.append([chunk, chunk + 1])
        return runs

    def _load(self, array: Any, start: int, stop: int) -> NDArray[Any]:
        try:
            return np.asarray(array[start:stop])
        except Exception as error:  # each codec has its own
            where = self.locate(start * (self._width or 1))
            raise InputError(f"{where}: a chunk is damaged ({error}). Copy it again.") from None
        finally:
            if self._array is None:
                self._file.check()
            else:
                self._folder.check(array, start, stop, self._looks_same)

    def _looks_same(self) -> bool:
        return not hasattr(self, "digest") or self._sampled_digest() == self.digest

    def _opened(self) -> Any:
        if self._array is not None:
            return self._array
        self._file.check()
        return kept_open(self._open)

    def _open(self) -> Any:
        try:
            import zarr
        except ImportError:
            raise InputError(f"{self._path} needs Zarr. Run: {install_command('zarr')}") from None
        try:
            is_zip = self._path.is_file()
            store = zarr.storage.ZipStore(self._path, mode="r") if is_zip else str(self._path)
            node = zarr.open(store, mode="r")
            arrays = dict(node.arrays()) if isinstance(node, zarr.Group) else {"": node}
        except Exception as error:
            raise InputError(f"{self._path} is not a Zarr store ({error}).") from None
        names = list(arrays) if len(arrays) == 1 else [self._field, "input_ids", "tokens"]
        for name in names:
            if name in arrays:
                return arrays[name]
        raise InputError(
            f"{self._path} holds the arrays {', '.join(sorted(arrays)) or '(none)'}. "
            "Set data.text_field to the one with the token ids."
        )
