"""A cache entry's index and checksums, and reads that verify every block that they touch.

`checksums.bin` has a CRC-32 of each block of each file. The CRCs are seeded from the index, and the
index holds the entry's key and a hash of itself. So no file can pass for another entry's.
"""

import functools
import hashlib
import itertools
import json
import struct
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from megatron_bridge.data.files import OUT_OF_RESOURCES, FileArray, OpenFile, kept_open

Index = dict[str, Any]

INDEX = "index.json"

_CHECKSUMS = "checksums.bin"
_BLOCK = 1 << 12  # a page, so verifying a read fetches no more of the file from the disk
_CHUNK = 1 << 22


class DamagedEntry(Exception):
    """Its argument is the path of a file that does not hold what was written."""


def write_index(files: Path, metadata: Index, key: str, target: Path) -> Index:
    """Write into `target` the checksums and the index for `metadata["sizes"]` in `files`."""
    index: Index = metadata | {"key": key}
    index |= {"seed": _hash(index), "crcs": {}}
    with (target / _CHECKSUMS).open("wb") as checksums:
        for name in sorted(index["sizes"]):
            seed, crc = _seed(index, name), 0
            with (files / name).open("rb") as file:
                while chunk := file.read(_CHUNK):
                    checksums.write(_checksums(chunk, seed))
                    crc = zlib.crc32(chunk, crc)
            index["crcs"][name] = crc
    (target / INDEX).write_text(json.dumps(index | {"hash": _hash(index)}))
    return index


def read_index(folder: Path, key: str) -> Index | None:
    """None if the entry is absent, or has damage that shows without reading its data."""
    with suppress(DamagedEntry, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        try:
            index: Index = json.loads(OpenFile(folder / INDEX).read(0, 1 << 16))
            sizes = dict(index["sizes"])
            if index.keys() & {"key", "seed", "crcs", "hash"}:
                if (index.pop("hash"), index["key"]) != (_hash(index), key):
                    return None
                sizes[_CHECKSUMS] = 4 * sum(map(_blocks, sizes.values()))
            if all((folder / name).stat().st_size == size for name, size in sizes.items()):
                return index
        except OSError as error:
            raise _explained(error, folder / INDEX) from None
    return None


class EntryFiles:
    """An index from the first release has no checksums, and its files are read unverified."""

    def __init__(self, folder: Path, index: Index) -> None:
        self.folder, self.index = folder, index
        self.has_checksums = "seed" in index
        self._sizes: dict[str, int] = index["sizes"]
        self.size = sum(self._sizes.values())
        names = sorted(self._sizes)
        counts = itertools.accumulate((_blocks(self._sizes[name]) for name in names), initial=0)
        self._first_checksums = dict(zip(names, counts, strict=False))
        self._seeds = {name: _seed(index, name) for name in names if self.has_checksums}
        self._openers = {
            name: functools.partial(OpenFile, folder / name) for name in [*names, _CHECKSUMS]
        }

    def read(self, name: str, start: int, stop: int) -> bytes:
        """Every read is verified, not just a block's first: damage can come at any time."""
        if not self.has_checksums:
            return self._read(name, start, stop)
        first, end = start // _BLOCK, _blocks(stop)
        blocks = self._read(name, first * _BLOCK, min(end * _BLOCK, self._sizes[name]))
        before = self._first_checksums[name]
        stored = self._read(_CHECKSUMS, 4 * (before + first), 4 * (before + end))
        if _checksums(blocks, self._seeds[name]) != stored:
            raise DamagedEntry(self.folder / name)
        return blocks[start - first * _BLOCK : stop - first * _BLOCK]

    def array(self, name: str, dtype: str) -> FileArray:
        length = self._sizes[name] // np.dtype(dtype).itemsize
        return FileArray(functools.partial(self.read, name), dtype, length)

    def crc(self, name: str) -> int:
        """Of a whole file. It is stored, unless the entry has no checksums."""
        return int(self.index["crcs"][name]) if self.has_checksums else self._read_through(name)

    def verify(self) -> None:
        for name in self._sizes:
            self._read_through(name)

    def _read_through(self, name: str) -> int:
        size, crc = self._sizes[name], 0
        for start in range(0, size, _CHUNK):
            crc = zlib.crc32(self.read(name, start, min(start + _CHUNK, size)), crc)
        return crc

    def _read(self, name: str, start: int, stop: int) -> bytes:
        try:
            content = kept_open(self._openers[name]).read(start, stop)
        except OSError as error:
            raise _explained(error, self.folder / name) from None
        if len(content) < stop - start:
            raise DamagedEntry(self.folder / name)
        return content


def _explained(error: OSError, path: Path) -> Exception:
    return error if error.errno in OUT_OF_RESOURCES else DamagedEntry(path)


def _blocks(size: int) -> int:
    return -(-size // _BLOCK)


def _checksums(content: bytes, seed: int) -> bytes:
    view = memoryview(content)
    crcs = [zlib.crc32(view[at : at + _BLOCK], seed) for at in range(0, len(view), _BLOCK)]
    return struct.pack(f"<{len(crcs)}I", *crcs)


def _seed(index: Index, name: str) -> int:
    return zlib.crc32(f"{index['seed']} {name}".encode())


def _hash(index: Index) -> str:
    return hashlib.sha256(json.dumps(index, sort_keys=True).encode()).hexdigest()
