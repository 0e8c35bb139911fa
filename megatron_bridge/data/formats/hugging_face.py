"""Hugging Face `datasets`: opens one from the hub or a folder, and reads its records."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from megatron_bridge.data.formats import base
from megatron_bridge.data.formats.base import DataRecord, import_optional, one_line, wanted_columns
from megatron_bridge.data.formats.columnar import BATCH_ROWS
from megatron_bridge.errors import InputError
from megatron_bridge.storage.hub import cache_first


def open_dataset(
    name: str, *, subset: str | None, split: str, revision: str | None, streaming: bool
) -> Any:
    datasets = import_optional("datasets", f"the dataset {name}")
    if os.path.isabs(name) and not os.path.isdir(name):
        raise InputError(f"there is no folder {name}. Give a dataset's folder, or its hub id.")
    if any(os.path.isfile(f"{name}/{file}") for file in ("state.json", "dataset_dict.json")):
        raise InputError(f"save_to_disk wrote {name}. Give it as a folder of files.")

    def load(offline: bool) -> Any:
        with _quietly(datasets, offline):
            return datasets.load_dataset(
                name, subset, split=split, revision=revision, streaming=streaming
            )

    try:
        if streaming or os.path.isdir(name):
            return load(offline=False)
        # Offline, the library takes the newest revision that it has. The fingerprint tells which.
        identity = ["dataset", name, subset, split, revision]
        return cache_first(identity, load, lambda dataset: dataset._fingerprint)
    except Exception as error:  # the hub, the file system and each parser have their own
        # An unknown split's error lists the splits, and an unknown subset's the subsets.
        cause = f": {one_line(error.__cause__)}" if error.__cause__ else ""
        raise InputError(
            f"cannot open the dataset {name} ({one_line(error)}{cause}). "
            "Check its name, subset, split and revision, and that its files can be read."
        ) from None


def local_files(name: str, subset: str | None, split: str) -> list[Path]:
    """The data files of a dataset that `open_dataset` has opened, if it is in a folder."""
    if not os.path.isdir(name):
        return []
    datasets = import_optional("datasets", f"the dataset {name}")
    with _quietly(datasets, offline=False):
        files = datasets.load_dataset_builder(name, subset).config.data_files or {}
    return [Path(file) for file in files.get(split, ()) if os.path.isfile(file)]


def shard_count(dataset: Any) -> int:
    """The number of shards that can be read independently: 1 unless the dataset is streamed."""
    return int(getattr(dataset, "num_shards", 1))


def dataset_records(
    dataset: Any, name: str, wanted: Sequence[str], shard: int | None = None
) -> Iterator[DataRecord]:
    shards = shard_count(dataset)
    if shard is not None and not 0 <= shard < shards:
        raise ValueError(f"{name} has {shards} shards, so there is no shard {shard}")
    if shard is not None and shards > 1:
        dataset = dataset.shard(shards, shard)
        name = f"{name}, shard {shard}"
    number = 1
    try:
        for batch in _narrowed(dataset, name, wanted).iter(BATCH_ROWS):
            for values in zip(*batch.values(), strict=True):
                where = f"{name}, record {number}"
                fields = dict(zip(batch, map(_plain, values), strict=True))
                if _length(fields) > base.MAX_RECORD_CHARACTERS:
                    raise base.too_long(where)
                yield DataRecord(fields, where)
                number += 1
    except InputError:
        raise
    except Exception as error:
        # A run is restarted after a RuntimeError, which may cure a network fault but not bad input.
        is_network = isinstance(error, ConnectionError | TimeoutError) or "http" in str(type(error))
        raise (RuntimeError if is_network else InputError)(
            f"{name}, record {number}: reading failed here or soon after ({one_line(error)}). "
            "Check the dataset's files and the connection to them."
        ) from error


def _narrowed(dataset: Any, name: str, wanted: Sequence[str]) -> Any:
    if getattr(dataset, "format", {}).get("type") == "custom":
        return dataset  # its transform may make the wanted columns from any of the others
    dataset = dataset.with_format(None)
    if dataset.column_names is None:
        return dataset
    return dataset.select_columns(wanted_columns(name, dataset.column_names, wanted))


def _plain(value: Any) -> Any:
    """Convert the arrays and tensors that a user's `map` or transform may return to lists."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and value and type(value[0]) is not int:
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _length(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_length, value.values()))
    if isinstance(value, list) and value and type(value[0]) is not int:
        return sum(map(_length, value))
    return len(value) if isinstance(value, str | list) else 1


@contextmanager
def _quietly(datasets: Any, offline: bool) -> Iterator[None]:
    """Hide the library's progress bars. Downloads keep theirs, which are huggingface_hub's."""
    with ExitStack() as stack:
        if not datasets.are_progress_bars_disabled():
            datasets.disable_progress_bars()
            stack.callback(datasets.enable_progress_bars)
        if offline:
            stack.enter_context(patch.object(datasets.config, "HF_HUB_OFFLINE", True))
            stack.callback(datasets.logging.set_verbosity, datasets.logging.get_verbosity())
            datasets.logging.set_verbosity_error()  # or it warns that the hub lacks the dataset
        yield
