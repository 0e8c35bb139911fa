"""What a file's name says about it."""

import os
import re

from megatron_bridge.config.sections.sources import Format
from megatron_bridge.storage.compression import COMPRESSIONS

TEXT_FORMATS = ("text", "jsonl", "csv", "fasta")

_EXTENSIONS: dict[Format, str] = {
    "jsonl": ".jsonl .ndjson .json .jsonlines",
    "csv": ".csv .tsv .psv .tab",
    "fasta": ".fasta .fa .faa .fna .ffn .frn .fas .fsa .mpfa .pep",
    "parquet": ".parquet .parq .pq",
    "arrow": ".arrow .arrows .feather .ipc",
    "megatron": ".bin .idx",
    "numpy": ".npy",
    "zarr": ".zarr",
}
# Read as plain text, these would train on their markup or their bytes without a complaint.
_UNREADABLE = (
    ".xlsx .xlsm .xls .ods .docx .doc .odt .rtf .pptx .pdf .epub .zip .tar .tgz .7z .rar .lz4 .br "
    ".npz .pt .pth .ckpt .safetensors .gguf .pkl .pickle .h5 .hdf5 .db .sqlite .avro .orc "
    ".tfrecord .bam .png .jpg .jpeg .gif .webp .bmp .tif .tiff .mp3 .wav .flac .mp4 .so .pyc .exe"
)
_FORMATS: dict[str, Format | None] = {
    **{suffix: format for format, listed in _EXTENSIONS.items() for suffix in listed.split()},
    **dict.fromkeys(_UNREADABLE.split()),
}
_CLUTTER = re.compile(
    r"""
    \..* | ~\$.* | .*~ | \#.*\# | .*\.(bak|orig|swp|tmp|lock|crc|md5|sha1|sha256|fai|gzi)
    | __macosx | __pycache__ | thumbs\.db | desktop\.ini | dataset_infos?\.json
    | _success | _temporary | _(common_)?metadata | _(started|committed)_\d+
    | (readme|licen[cs]e(-mit|-apache)?|copying|notice|changelog|(md5|sha\d+)sums?)(\.(md|txt|rst))?
    """,
    re.IGNORECASE | re.VERBOSE,
)


def extension(name: str) -> str:
    """In lower case, and before any suffix of compression."""
    stem, suffix = os.path.splitext(name.lower())
    return os.path.splitext(stem)[1] if suffix in COMPRESSIONS else suffix


def format_of(name: str) -> Format | None:
    """None for a kind of file that nothing here reads."""
    return "zarr" if name.lower().endswith(".zarr.zip") else _FORMATS.get(extension(name), "text")


def is_clutter(name: str) -> bool:
    """Whether a file or folder is of a kind that lies around data without being any."""
    return _CLUTTER.fullmatch(name) is not None
