"""Reading text as people save it: UTF-8, -16 or -32, with any mark and any line ending."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron_bridge.config.errors import InputError

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@contextmanager
def open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """Open a user's text file. Lines end in a plain newline, and no mark is left."""
    try:
        with path.open("rb") as raw:
            encoding = _detect_encoding(path, raw.read(4096))
            raw.seek(0)
            try:
                yield io.TextIOWrapper(raw, encoding=encoding)
            except UnicodeDecodeError:
                line = _first_undecodable_line(path, encoding)
                name = encoding.removesuffix("-sig").upper()
                raise InputError(
                    f"{path}, line {line}: this is not {name} text. Save the file as UTF-8."
                ) from None
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        if error.filename != str(path):
            raise
        raise InputError(f"cannot read {path}: {error.strerror}.") from None


def _detect_encoding(path: Path, start: bytes) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    if b"\0" not in start:
        return "utf-8-sig"
    # Without a mark, UTF-16 shows by the zero byte of each Latin character.
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) // 4 and min(even, odd) <= len(start) // 50:
        return "utf-16-le" if odd > even else "utf-16-be"
    if even + odd <= len(start) // 10 and "\ufffd" not in start[:-3].decode(errors="replace"):
        return "utf-8-sig"  # text with a stray zero
    raise InputError(f"{path} holds binary data, not text. Give a text file, saved as UTF-8.")


def _first_undecodable_line(path: Path, encoding: str) -> int:
    line = 1
    with path.open(encoding=encoding, errors="replace") as text:
        while block := text.read(1 << 20):
            before, found, _ = block.partition("\N{REPLACEMENT CHARACTER}")
            line += before.count("\n")
            if found:
                break
    return line
