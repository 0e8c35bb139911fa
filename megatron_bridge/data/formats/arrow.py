"""Arrow IPC, as a stream (which `datasets` writes) or as a file (Feather)."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from megatron_bridge.data.formats.base import Record
from megatron_bridge.data.formats.batches import batch_records
from megatron_bridge.data.formats.checks import import_optional, wanted_columns
from megatron_bridge.storage.text import open_bytes

_FILE_MARK = b"ARROW1"


def read_arrow(path: Path, wanted: Sequence[str]) -> Iterator[Record]:
    return batch_records(path, "Arrow", _batches(path, wanted))


def _batches(path: Path, wanted: Sequence[str]) -> Iterator[Any]:
    pyarrow = import_optional("pyarrow", path)
    with open_bytes(path) as file:
        is_stream = file.read(len(_FILE_MARK)) != _FILE_MARK
    with pyarrow.memory_map(str(path)) as mapped:
        if is_stream:
            reader = batches = pyarrow.ipc.open_stream(mapped)
        else:
            reader = pyarrow.ipc.open_file(mapped)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        columns = wanted_columns(path, reader.schema.names, wanted)
        for batch in batches:
            selected = batch.select(columns)
            selected.validate(full=True)  # damaged offsets would otherwise crash the process
            yield selected
