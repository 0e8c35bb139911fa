"""Presents a file, a Python dataset or a Hugging Face dataset as shards of records."""

import functools
import hashlib
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron_bridge.config.sections.sources import HUB, Format, SourceConfig
from megatron_bridge.data import formats
from megatron_bridge.data.cache import Cache
from megatron_bridge.data.cache.objects import fetch
from megatron_bridge.data.files import SourceFile
from megatron_bridge.data.formats import hugging_face
from megatron_bridge.data.formats.base import DataRecord, DataShard, rough_size
from megatron_bridge.data.records.encoding import RecordEncoder
from megatron_bridge.data.records.token_ids import TRL_MASKS
from megatron_bridge.data.remote_file import RemoteFile
from megatron_bridge.errors import InputError
from megatron_bridge.seeds import generators_restored, seed_generators
from megatron_bridge.storage.hub_datasets import local_files
from megatron_bridge.storage.object_store import StoreError

_ITEMS_PER_SEED = 256
_CHARACTERS_PER_CHECK = 1 << 18


def file_shard(
    path: Path, format: Format, encoder: RecordEncoder, check_now: bool = False
) -> DataShard:
    """Without `check_now`, only the file's size is known until it is first read."""
    file = SourceFile(path)
    if check_now:
        file.check()
    read = functools.partial(formats.read_records, path, format, encoder.wanted)
    records = functools.partial(_while_unchanged, [file], read)
    return DataShard(records, [*file.version, format], file.size, ascii(path.name))


def remote_shard(
    file: RemoteFile, format: Format, encoder: RecordEncoder, cache: Cache, is_stream: bool
) -> DataShard:
    """It is downloaded when it is first read, so never if its tokens are in the cache."""

    def records() -> Iterator[DataRecord]:
        try:
            (path,) = fetch(cache, [file])
        except StoreError as error:
            if is_stream:  # a run is restarted after a RuntimeError, but not after bad input
                raise RuntimeError(str(error)) from error
            raise
        copy, url = str(path), str(file)
        try:
            for record in file_shard(path, format, encoder).records():
                yield record._replace(where=record.where.replace(copy, url))
        except InputError as error:
            raise InputError(str(error).replace(copy, url)) from None

    return DataShard(records, [*file.version, format], file.objects[0].size, ascii(file.name))


def is_hugging_face(dataset: Any) -> bool:
    library = sys.modules.get("datasets")
    # A user's own module may be named `datasets` too.
    names = ("Dataset", "IterableDataset")
    return any(isinstance(dataset, getattr(library, name, ())) for name in names)


def holds_documents(dataset: Any) -> bool:
    """Whether the items are tokenised into the cache: text, chats or any Hugging Face dataset."""
    if is_hugging_face(dataset):
        return True
    item = dataset[0]
    if isinstance(item, Mapping):
        return not item.keys() & {"input_ids", "tokens"} and any(
            isinstance(value, str | list) for value in item.values()
        )
    return isinstance(item, str)


def has_trl_masks(dataset: Any) -> bool:
    """Such items are documents, of any length, whose masks only the reader of records knows."""
    item = dataset[0]
    return isinstance(item, Mapping) and "input_ids" in item and any(m in item for m in TRL_MASKS)


def dataset_shards(dataset: Any, source: SourceConfig, encoder: RecordEncoder) -> list[DataShard]:
    if not is_hugging_face(dataset):
        records = functools.partial(_item_records, dataset, source.path)
        return [DataShard(records, _digest(records()), runs_code=True)]
    read = functools.partial(hugging_face.dataset_records, dataset, source.path, encoder.wanted)
    if hasattr(dataset, "__len__"):
        return [DataShard(read, dataset._fingerprint, runs_code=True)]
    # A stream has no cheap version number, so a digest of its first records serves as one.
    first = _digest(itertools.islice(read(0), 16))
    if source.kind != "hub" and first != _digest(itertools.islice(read(0), 16)):
        raise InputError(
            f"{source.path} gives other records each time that it is read, so a run could not "
            "resume. Seed any randomness from the record itself, as with map(with_indices=True)."
        )
    version = [source.path, source.subset, source.split, source.revision, first]
    files = []
    if source.kind == "hub":
        folder, split = source.path.removeprefix(HUB), source.split or "train"
        files = list(map(SourceFile, local_files(folder, source.subset, split)))
    return [
        DataShard(
            functools.partial(_while_unchanged, files, functools.partial(read, index)),
            [*version, index],
            runs_code=True,
        )
        for index in range(hugging_face.shard_count(dataset))
    ]


def _item_records(dataset: Any, name: str) -> Iterator[DataRecord]:
    """Seeded, so that random items are the same for every rank and every resume."""
    for first in range(0, len(dataset), _ITEMS_PER_SEED):
        with generators_restored():
            seed_generators(first)
            items = [dataset[i] for i in range(first, min(first + _ITEMS_PER_SEED, len(dataset)))]
        for index, item in enumerate(items, first):
            if not isinstance(item, str | Mapping):
                raise InputError(
                    f"{name}, item {index}: expected text, like item 0, not {item!r:.60}."
                )
            yield DataRecord(item, f"{name}, item {index}")


def _digest(records: Iterator[DataRecord]) -> str:
    digest = hashlib.sha256()
    for record in records:
        digest.update(ascii(record.content).encode())
    return digest.hexdigest()


def _while_unchanged(
    files: Sequence[SourceFile], read: Callable[[], Iterator[DataRecord]]
) -> Iterator[DataRecord]:
    """Hold records back until their files are seen to be unchanged since they were opened."""
    held: list[DataRecord] = []

    def release() -> Iterator[DataRecord]:
        for file in files:
            file.check()
        yield from held
        held.clear()

    size = 0
    yield from release()
    records = read()
    while True:
        try:
            held.append(next(records))
        except StopIteration:
            break
        except Exception:  # a change explains it best, and a reader may want no more records
            yield from release()
            raise
        if (size := size + rough_size(held[-1].content)) > _CHARACTERS_PER_CHECK:
            yield from release()
            size = 0
    yield from release()
