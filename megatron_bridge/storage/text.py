"""Opens users' files, as bytes or as text in UTF-8, UTF-16 or UTF-32, compressed or not."""

import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

from megatron_bridge.errors import InputError
from megatron_bridge.storage.compression import BLOCK_BYTES, COMPRESSIONS, Decompressed

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_watcher: ContextVar[Callable[[BinaryIO], None] | None] = ContextVar("watcher", default=None)


@contextmanager
def open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """Open a user's text file. Line endings become newlines, and a byte-order mark is removed."""
    with _open_decompressed(path) as raw:
        encoding = _detect_encoding(path, raw.peek(4096)[:4096])
        try:
            yield io.TextIOWrapper(raw, encoding=encoding)
        except UnicodeDecodeError:
            line = _first_undecodable_line(path, encoding)
            name = encoding.removesuffix("-sig").upper()
            raise InputError(
                f"{path}, line {line}: this is not {name} text. Save the file as UTF-8."
            ) from None


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """Open a user's file without decompressing or decoding it."""
    try:
        with path.open("rb") as file:
            if file.peek(len(_LFS_POINTER)).startswith(_LFS_POINTER):
                raise InputError(
                    f"{path} is a Git LFS pointer, not the data. "
                    "Run `git lfs pull` in its repository."
                )
            if watcher := _watcher.get():
                watcher(file)
            yield file
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        if error.filename != str(path):
            raise
        raise InputError(f"cannot read {path}: {error.strerror}.") from None


@contextmanager
def watching_files(watcher: Callable[[BinaryIO], None]) -> Iterator[None]:
    """Pass each file that this thread opens to `watcher`, which can follow its read position."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


@contextmanager
def _open_decompressed(path: Path) -> Iterator[io.BufferedReader]:
    with open_bytes(path) as file:
        is_compressed = path.suffix.lower() in COMPRESSIONS
        yield io.BufferedReader(Decompressed(path, file), BLOCK_BYTES) if is_compressed else file


def _detect_encoding(path: Path, start: bytes) -> str:
    """json reads the byte-order mark. No library reliably recognises UTF-16 that lacks one.

    json judges by the first character, and silently misreads text that starts with a curly quote
    or an ideographic space. chardet takes UTF-8 with colour codes for binary data, and
    charset-normalizer for UTF-16. So zero bytes are counted: in UTF-16, a Latin character has one.
    """
    if (encoding := json.detect_encoding(start)) in ("utf-16", "utf-32"):
        return encoding
    if b"\0" not in start:
        return "utf-8-sig"
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) // 4 and min(even, odd) <= len(start) // 50:
        return "utf-16-le" if odd > even else "utf-16-be"
    if even + odd <= len(start) // 10 and "\ufffd" not in start[:-3].decode(errors="replace"):
        return "utf-8-sig"  # text with a stray zero
    raise InputError(f"{path} holds binary data, not text. Give a text file, saved as UTF-8.")


def _first_undecodable_line(path: Path, encoding: str) -> int:
    # Scraped text has replacement characters of its own, so escapes are used where they work.
    escapes = encoding == "utf-8-sig"
    undecodable = re.compile("[\udc80-\udcff]" if escapes else "\ufffd")
    line = 1
    with _open_decompressed(path) as raw:
        text = io.TextIOWrapper(raw, encoding, "surrogateescape" if escapes else "replace")
        while block := text.read(1 << 20):
            if found := undecodable.search(block):
                return line + block.count("\n", 0, found.start())
            line += block.count("\n")
    return line
