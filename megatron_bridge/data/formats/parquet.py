"""Parquet, a few rows of the wanted columns at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from megatron_bridge.data.formats.base import Record
from megatron_bridge.data.formats.batches import BATCH_ROWS, batch_records
from megatron_bridge.data.formats.checks import import_optional, wanted_columns
from megatron_bridge.storage.text import open_bytes


def read_parquet(path: Path, wanted: Sequence[str]) -> Iterator[Record]:
    return batch_records(path, "Parquet", _batches(path, wanted))


def _batches(path: Path, wanted: Sequence[str]) -> Iterator[Any]:
    parquet = import_optional("pyarrow.parquet", path)
    with open_bytes(path) as file:
        # Without a buffer a row group's whole column is read at once, and it can be gigabytes.
        table = parquet.ParquetFile(
            file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        columns = wanted_columns(path, table.schema_arrow.names, wanted)
        yield from table.iter_batches(BATCH_ROWS, columns=columns, use_threads=False)
