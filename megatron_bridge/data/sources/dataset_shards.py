"""Presents a Python or Hugging Face dataset of documents as shards of records, like files."""

import functools
import hashlib
import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from megatron_bridge.config.sections.sources import SourceConfig
from megatron_bridge.data.formats import hugging_face
from megatron_bridge.data.formats.base import DataRecord, DataShard
from megatron_bridge.data.records.encoding import Encoder
from megatron_bridge.errors import InputError

_ITEMS_PER_SEED = 256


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


def dataset_shards(
    dataset: Any, source: SourceConfig, encoder: Encoder, is_stream: bool
) -> list[DataShard]:
    if not is_hugging_face(dataset):
        records = functools.partial(_item_records, dataset, source.path)
        return [DataShard(records, _digest(records()))]
    read = functools.partial(hugging_face.dataset_records, dataset, source.path, encoder.wanted)
    if not is_stream:
        return [DataShard(read, dataset._fingerprint)]
    # A stream has no cheap version number, so a digest of its first records serves as one.
    first = _digest(itertools.islice(read(0), 16))
    if source.kind != "hub" and first != _digest(itertools.islice(read(0), 16)):
        raise InputError(
            f"{source.path} gives other records each time that it is read, so a run could not "
            "resume. Seed any randomness from the record itself, as with map(with_indices=True)."
        )
    version = [source.path, source.subset, source.split, source.revision, first]
    count = hugging_face.shard_count(dataset)
    return [DataShard(functools.partial(read, index), [*version, index]) for index in range(count)]


def _item_records(dataset: Any, name: str) -> Iterator[DataRecord]:
    """Seeded, so that random items are the same for every rank and every resume."""
    from megatron_bridge.seeds import generators_restored, seed_generators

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
