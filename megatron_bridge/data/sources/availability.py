"""Checks whether a recipe's data can be opened quickly: it is local, and cached or small."""

import functools
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.base import Split
from megatron_bridge.config.sections.sources import SourceConfig
from megatron_bridge.data import formats
from megatron_bridge.data.cache import Cache, CacheJob, EntryFiles
from megatron_bridge.data.cache.checksums import Index
from megatron_bridge.data.sources.checks import FindFiles
from megatron_bridge.data.sources.dataset_builder import DatasetBuilder
from megatron_bridge.data.sources.released import ReleasedLoader
from megatron_bridge.data.sources.source_loader import SourceLoader
from megatron_bridge.data.tokenizers import Tokenizer
from megatron_bridge.errors import InputError
from megatron_bridge.storage.urls import is_url

SMALL_BYTES = 1 << 24

_KINDS = {
    "hub": "may have to be downloaded",
    "given": "is given in Python",
    "code": "is built by your code",
}


class _NotPrepared(Exception):
    pass


class _ReadOnlyCache(Cache):
    def repair(self, job: CacheJob, files: EntryFiles, damaged: Path) -> EntryFiles:
        raise _NotPrepared

    def _make(self, job: CacheJob, wait: bool) -> Index:
        if index := self.peek(job):  # it only lacks checksums
            return index
        raise _NotPrepared


def obstacles(recipe: Recipe, tokenizer: Tokenizer, released: Container[Split] = ()) -> list[str]:
    """A sentence for each source that would be slow to open. Tokenises and writes nothing."""
    config = recipe.data
    cache = _ReadOnlyCache(config.cache_dir)
    find_files = functools.cache(formats.find_files)
    found = []
    in_run_folder = cache.folder.is_relative_to(recipe.run_dir)
    allowance = 0 if in_run_folder else SMALL_BYTES
    for split, sources in config.sources.items():
        for index, source in enumerate(sources):
            key = config.key_of(split, index)
            if source.kind in _KINDS:
                found.append(f"{key}: {source.path} {_KINDS[source.kind]}.")
                continue
            if is_url(source.path):
                found.append(f"{key}: {source.path} {_KINDS['hub']}.")
                continue
            try:
                size = _bytes_of(source, find_files)
            except InputError as error:
                found.append(f"{key}: {error}")
                continue
            if size <= allowance:
                allowance -= size
                continue
            kind = ReleasedLoader if split in released else SourceLoader
            loader = kind(recipe, tokenizer, cache, find_files, datasets={}, workers=1)
            if not _is_prepared(loader, split, source):
                found.append(f"{key}: {source.path} is not prepared (megatron-hooks prepare).")
    return found


def _bytes_of(source: SourceConfig, find_files: FindFiles) -> int:
    if source.kind == "builtin":
        return 1
    format, files = find_files(source.path, source.format)
    if format == "megatron":
        raise InputError(f"{source.path} is read by Megatron, which takes a while to import.")
    # A Zarr array is a folder, and is assumed to be large.
    paths = (file for file in files if isinstance(file, Path))
    return sum(SMALL_BYTES + 1 if path.is_dir() else path.stat().st_size for path in paths)


def _is_prepared(loader: SourceLoader, split: Split, source: SourceConfig) -> bool:
    try:
        with suppress(InputError):  # opening the corpus reports it, under its key
            list(DatasetBuilder(loader, split, source, name="").parts())
    except _NotPrepared:
        return False
    return True
