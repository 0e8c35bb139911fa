"""From pyarrow's batches of columns to records."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_bridge.data.formats import base
from megatron_bridge.data.formats.base import Record
from megatron_bridge.data.formats.checks import import_optional, one_line, too_long
from megatron_bridge.errors import InputError

BATCH_ROWS = 256


def batch_records(path: Path, format_name: str, batches: Iterator[Any]) -> Iterator[Record]:
    """`batches` should open the file when first asked, so that its errors are explained here."""
    pyarrow = import_optional("pyarrow", path)
    number = 1
    try:
        for batch in batches:
            for start in range(0, batch.num_rows, BATCH_ROWS):
                rows = batch.slice(start, BATCH_ROWS)
                if rows.nbytes > base.MAX_RECORD_CHARACTERS:
                    _refuse_long_rows(path, rows, number)
                for fields in rows.to_pylist():
                    yield Record(fields, f"{path}, record {number}")
                    number += 1
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"{path}, record {number}: the file is damaged, cut short or not {format_name} "
            f"({one_line(error)}). Download or write it again."
        ) from None


def _refuse_long_rows(path: Path, rows: Any, first_number: int) -> None:
    for row in range(rows.num_rows):
        length = sum(_length(column.slice(row, 1)) for column in rows.columns)
        if length > base.MAX_RECORD_CHARACTERS:
            raise too_long(f"{path}, record {first_number + row}")


def _length(array: Any) -> int:
    """Characters, or numbers, counted without making Python objects of them."""
    import pyarrow.compute

    if pyarrow.types.is_dictionary(array.type):
        return _length(array.dictionary_decode())
    if pyarrow.types.is_struct(array.type):
        return sum(map(_length, array.flatten()))
    if pyarrow.types.is_nested(array.type) and hasattr(array, "value_lengths"):
        return _length(array.flatten())
    if array.type in (pyarrow.string(), pyarrow.large_string(), pyarrow.string_view()):
        lengths = pyarrow.compute.utf8_length(array.cast(pyarrow.large_string()))
        return int(lengths.sum().as_py() or 0)
    return len(array)
