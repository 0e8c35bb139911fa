"""Tokenises a source once, into a file that every rank maps into memory."""

import hashlib
import json
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from megatron_bridge.config.errors import InputError
from megatron_bridge.data.sources import Passage, read_passages, source_version
from megatron_bridge.data.tokenizers import Tokenizer

FORMAT = 1

_BATCH_CHARACTERS = 1 << 22
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tokens:
    ids: NDArray[np.unsignedinteger[Any]]
    digest: str
    """Of the ids, so it outlives a move or a new copy of the file."""


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "megatron-hooks"


def cached_tokens(source: str, tokenizer: Tokenizer, text_field: str, cache_dir: Path) -> Tokens:
    """The source's tokens. Of the ranks that ask at once, one does the work and the rest wait."""
    identity = json.dumps([FORMAT, source_version(source), tokenizer.fingerprint, text_field])
    stem = cache_dir / hashlib.sha256(identity.encode()).hexdigest()[:32]
    if tokens := _open(stem):
        return tokens
    try:
        cache_dir.mkdir(parents=True, exist_ok=True)
        with FileLock(stem.with_suffix(".lock")):
            if not _open(stem):
                _log.info("Tokenising %s", source)
                _write(stem, source, tokenizer, text_field)
    except OSError as error:
        raise InputError(
            f"cannot write the token cache in {cache_dir} ({error}). Set data.cache_dir."
        ) from None
    tokens = _open(stem)
    assert tokens is not None
    return tokens


def _open(stem: Path) -> Tokens | None:
    """None if the entry is absent or damaged."""
    try:
        index = json.loads(stem.with_suffix(".json").read_text())
        ids = np.memmap(stem.with_suffix(".bin"), index["dtype"], mode="r")
        return Tokens(np.asarray(ids), index["digest"]) if len(ids) == index["tokens"] else None
    except (OSError, ValueError, KeyError):
        return None


def _write(stem: Path, source: str, tokenizer: Tokenizer, text_field: str) -> None:
    dtype = "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"
    partial, digest, count = stem.with_suffix(".partial"), hashlib.sha256(), 0
    try:
        with partial.open("wb") as file:
            for ids in _tokenise(read_passages(source, text_field), tokenizer, dtype):
                file.write(ids.data)
                digest.update(ids.data)
                count += len(ids)
            file.flush()
            os.fsync(file.fileno())
        if count == 0:
            raise InputError(f"{source} holds no text. Give a file with text in it.")
        partial.replace(stem.with_suffix(".bin"))
        index = {"format": FORMAT, "source": source, "dtype": dtype, "tokens": count}
        partial.write_text(json.dumps(index | {"digest": digest.hexdigest()}))
        partial.replace(stem.with_suffix(".json"))
    finally:
        partial.unlink(missing_ok=True)


def _tokenise(
    passages: Iterable[Passage], tokenizer: Tokenizer, dtype: str
) -> Iterator[NDArray[Any]]:
    start = np.array(tokenizer.document_start, dtype)
    end = np.array(tokenizer.document_end, dtype)
    at_start = True
    for batch in _batches(passages):
        parts = []
        for passage, ids in zip(
            batch, tokenizer.encode([each.text for each in batch]), strict=True
        ):
            if at_start:
                parts.append(start)
            parts.append(np.asarray(ids, dtype))
            if at_start := passage.ends_document:
                parts.append(end)
        yield np.concatenate(parts)


def _batches(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    batch: list[Passage] = []
    size = 0
    for passage in passages:
        batch.append(passage)
        size += len(passage.text) + 256  # a short document still costs its Python objects
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
