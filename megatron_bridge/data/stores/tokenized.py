"""Stores of the text that we tokenised: a block in memory, and an entry of the token cache."""

import bisect
import functools
import hashlib
import json
import re
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatron_bridge.data.cache import CacheEntry
from megatron_bridge.data.order import Ids
from megatron_bridge.data.records.encoding import Encoded
from megatron_bridge.data.stores.base import Range, TokenSpan, TokenStore, concatenate, kept_open

_NUMBERED = re.compile(r"(.*, (?:line|record) )(\d+)", re.DOTALL)


class _TokenizedStore(TokenStore):
    @abstractmethod
    def _arrays(self) -> tuple[TokenSpan, Ids]:
        """All the tokens, and the offsets at which documents start."""

    def read(self, ranges: Sequence[Range]) -> list[TokenSpan]:
        tokens, _ = self._arrays()
        return [tokens.cut(start, stop) for start, stop in ranges]

    def document_starts(self, start: int, stop: int, ids: NDArray[Any] | None = None) -> Ids:
        _, starts = self._arrays()
        return starts[starts.searchsorted(start, "right") : starts.searchsorted(stop)]

    def _document_at(self, offset: int) -> int:
        _, starts = self._arrays()
        return int(starts.searchsorted(offset, "right")) - 1


class TokenBlock(_TokenizedStore):
    """Tokens in memory. With `continues`, the first ones belong to an earlier document."""

    def __init__(self, encoded: Sequence[Encoded], continues: bool = False) -> None:
        spans = [TokenSpan(each.ids, each.trained) for each in encoded]
        self.span = concatenate(spans) if spans else TokenSpan(np.empty(0, np.uint32))
        self.length = len(self.span.ids)
        begins = [not continues, *(each.ends_document for each in encoded)][:-1]
        offsets = np.cumsum([0, *(len(each.ids) for each in encoded)])[:-1]
        self.starts: Ids = offsets[np.array(begins, bool)]
        self.places = [each.where for each, new in zip(encoded, begins, strict=True) if new]
        self.has_mask = self.prefers_whole_documents = self.span.trained is not None

    def locate(self, offset: int) -> str:
        return self.places[self._document_at(offset)]

    def _arrays(self) -> tuple[TokenSpan, Ids]:
        return self.span, self.starts


class CachedTokens(_TokenizedStore):
    def __init__(self, entry: CacheEntry) -> None:
        self._entry = entry
        self.version = str(entry.folder)
        self.length, self.digest = entry.metadata["tokens"], entry.metadata["digest"]
        self.has_mask = self.prefers_whole_documents = entry.metadata["has_mask"]

    def read(self, ranges: Sequence[Range]) -> list[TokenSpan]:
        """Copies, since a view would keep its file open."""
        spans = super().read(ranges)
        return [TokenSpan(ids.copy(), None if mask is None else mask.copy()) for ids, mask in spans]

    def locate(self, offset: int) -> str:
        document = self._document_at(offset)
        _, name = self._names[bisect.bisect_right(self._names, document, key=lambda n: n[0]) - 1]
        return f"{name}{self._entry.map('lines.bin', '<i8')[document] or ''}"

    @functools.cached_property
    def _names(self) -> list[tuple[int, str]]:
        return list(map(json.loads, (self._entry.folder / "files.jsonl").read_text().splitlines()))

    def _arrays(self) -> tuple[TokenSpan, Ids]:
        return kept_open(self._open)

    def _open(self) -> tuple[TokenSpan, Ids]:
        entry = self._entry
        trained = entry.map("trained.bin", "?") if entry.metadata["has_mask"] else None
        ids = entry.map("tokens.bin", entry.metadata["dtype"])
        return TokenSpan(ids, trained), entry.map("starts.bin", "<i8")


def write_tokens(blocks: Iterable[TokenBlock], vocab_size: int, folder: Path) -> dict[str, Any]:
    """Fill an entry for `CachedTokens`, and return its metadata."""
    dtype = "<u2" if vocab_size <= 1 << 16 else "<u4"
    digest, mask_digest = hashlib.sha256(), hashlib.sha256()
    tokens = documents = 0
    last_name = None
    with ExitStack() as stack:
        ids, starts, lines, trained, names = (
            stack.enter_context((folder / name).open("wb"))
            for name in ("tokens.bin", "starts.bin", "lines.bin", "trained.bin", "files.jsonl")
        )
        for block in blocks:
            ids.write(content := block.span.ids.astype(dtype).tobytes())
            digest.update(content)
            starts.write((block.starts + tokens).astype("<i8").tobytes())
            if block.span.trained is not None:
                _fill_with_ones(trained, tokens)
                trained.write(block.span.trained.tobytes())
                untrained = np.flatnonzero(~block.span.trained) + tokens
                mask_digest.update(untrained.astype("<i8").tobytes())
            numbers = []
            for place in block.places:
                match = _NUMBERED.fullmatch(place)
                name, number = match.groups() if match else (place, 0)
                if name != last_name:
                    names.write(json.dumps([documents, name]).encode() + b"\n")
                    last_name = name
                numbers.append(int(number))
                documents += 1
            lines.write(np.array(numbers, "<i8").tobytes())
            tokens += block.length
        if has_mask := trained.tell() > 0:
            _fill_with_ones(trained, tokens)
            digest.update(mask_digest.digest())
    return {
        "dtype": dtype,
        "tokens": tokens,
        "documents": documents,
        "has_mask": has_mask,
        "digest": digest.hexdigest(),
    }


def _fill_with_ones(file: Any, length: int) -> None:
    while (missing := length - file.tell()) > 0:
        file.write(b"\1" * min(missing, 1 << 20))
