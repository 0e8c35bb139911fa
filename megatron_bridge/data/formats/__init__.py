"""Finds a source's files, and reads the records of each file format in bounded memory."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from megatron_bridge.config.sections.sources import Format
from megatron_bridge.data.formats.base import DataRecord
from megatron_bridge.data.formats.columnar import read_columnar
from megatron_bridge.data.formats.csv_tables import read_csv
from megatron_bridge.data.formats.fasta import read_fasta
from megatron_bridge.data.formats.finding import find_local_files
from megatron_bridge.data.formats.json_lines import read_json
from megatron_bridge.data.formats.plain_text import read_plain_text, read_python_text
from megatron_bridge.data.formats.remote_finding import find_objects
from megatron_bridge.data.remote_file import RemoteFile
from megatron_bridge.storage.urls import is_url

__all__ = ["Found", "find_files", "read_python_text", "read_records"]

Found = tuple[Format, Sequence[Path | RemoteFile]]


def find_files(path: str, format: Format | None) -> Found:
    """The format and the files of a source's absolute path or URL."""
    return find_objects(path, format) if is_url(path) else find_local_files(path, format)


def read_records(path: Path, format: Format, wanted: Sequence[str]) -> Iterator[DataRecord]:
    """A file's records. `wanted` names the fields that may be used, in order of preference."""
    match format:
        case "text":
            return read_plain_text(path)
        case "jsonl":
            return read_json(path, wanted)
        case "csv":
            return read_csv(path, wanted)
        case "fasta":
            return read_fasta(path)
        case "parquet" | "arrow":
            return read_columnar(path, format, wanted)
    raise ValueError(f"{format} files hold arrays of tokens, not records")
