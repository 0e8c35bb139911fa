"""Reads gzip, zstd, bzip2 and xz files in bounded memory, and raises an error for any damage.

The decompressors are the libraries', but the loop over an archive's frames is ours, because
ready-made readers lose data in silence: fsspec returns a truncated archive without an error, and
the libraries' own file objects can take a damaged later frame for the end of the file.
"""

import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from megatron_bridge.errors import InputError

COMPRESSIONS = (".gz", ".zst", ".zstd", ".bz2", ".xz")

BLOCK_BYTES = 1 << 16


class Decompressed(io.RawIOBase):
    """The content of `file`, whose `path` ends in one of `COMPRESSIONS`."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._blocks = _decompress(path, file)
        self._left = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        filled = 0
        while filled < len(buffer):
            self._left = self._left or memoryview(next(self._blocks, b""))
            if not (count := min(len(self._left), len(buffer) - filled)):
                break
            buffer[filled : filled + count] = self._left[:count]
            self._left = self._left[count:]
            filled += count
        return filled


def _decompress(path: Path, file: BinaryIO) -> Iterator[bytes]:
    suffix = path.suffix.lower()
    data = b""
    while True:
        frame = _new_decompressor(suffix)
        # bzip2 and xz can limit their output. For the others, small inputs keep it bounded.
        limit = (BLOCK_BYTES,) if hasattr(frame, "needs_input") else ()
        while not frame.eof:
            if not data and getattr(frame, "needs_input", True) and not (data := file.read(2048)):
                raise InputError(f"{path} is cut short. Download or compress it again.")
            try:
                block = frame.decompress(data, *limit)
                data = b""
            except Exception as error:  # each library has its own
                raise InputError(
                    f"{path} is damaged, or not a {suffix} file ({error}). "
                    "Download or compress it again, or correct its name."
                ) from None
            if block:
                yield block
        data = frame.unused_data
        while not (data := data.lstrip(b"\0")):  # padding, which gzip and xz allow
            if not (data := file.read(2048)):
                return


def _new_decompressor(suffix: str) -> Any:
    # Imported late, because Python can be built without bz2 and lzma.
    if suffix == ".gz":
        return zlib.decompressobj(wbits=31)
    if suffix == ".bz2":
        import bz2

        return bz2.BZ2Decompressor()
    if suffix == ".xz":
        import lzma

        return lzma.LZMADecompressor()
    import zstandard

    return zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj()
