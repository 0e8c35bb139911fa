"""Resolves a source's path (a file, folder, glob or prefix) to files of one format, by name."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from glob import glob, has_magic
from pathlib import Path

from megatron_bridge.config.sections.sources import Format
from megatron_bridge.errors import InputError, closest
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
# Files and folders that are often found beside data, but hold none.
_CLUTTER = re.compile(
    r"""
    \..* | ~\$.* | .*~ | \#.*\# | .*\.(bak|orig|swp|tmp|lock|crc|md5|sha1|sha256|fai|gzi)
    | __macosx | __pycache__ | thumbs\.db | desktop\.ini | dataset_infos?\.json
    | _success | _temporary | _(common_)?metadata | _(started|committed)_\d+
    | (readme|licen[cs]e(-mit|-apache)?|copying|notice|changelog|(md5|sha\d+)sums?)(\.(md|txt|rst))?
    """,
    re.IGNORECASE | re.VERBOSE,
)
_METADATA = (".json", ".txt", ".md", ".yaml", ".yml")
_FEW_SIDE_FILES = 8
ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")
_SAVED_SHARD = re.compile(r"data-\d+-of-(\d+)\.arrow|dataset\.arrow")


def is_clutter(name: str) -> bool:
    return bool(_CLUTTER.fullmatch(name))


def extension(name: str) -> str:
    """The extension in lower case, ignoring a compression suffix such as .gz."""
    stem, suffix = os.path.splitext(name.lower())
    return os.path.splitext(stem)[1] if suffix in COMPRESSIONS else suffix


def format_of(name: str) -> Format | None:
    """The format that a file's name implies, or None if such files cannot be read."""
    return "zarr" if name.lower().endswith(".zarr.zip") else _FORMATS.get(extension(name), "text")


def find_local_files(path: str, format: Format | None) -> tuple[Format, list[Path]]:
    """The format and the files of an absolute path: a file, a folder, a glob or a prefix."""
    path = str(Path(path))
    indexed = [path + suffix for suffix in (".idx", ".bin") if os.path.isfile(path + suffix)]
    if indexed and (format == "megatron" or (format is None and not os.path.exists(path))):
        format, files = "megatron", indexed
    elif os.path.isfile(path):
        format, files = format or readable_format(path), [path]
    elif os.path.isdir(path):
        format, files = choose(path, list(list_folder(path)), format, is_folder=True)
    elif has_magic(path) and (files := list(list_glob(path)) or list(list_glob(path + ".idx"))):
        format, files = choose(path, files, format, is_folder=False)
    else:
        raise InputError(_nothing_at(path))
    return format, list(map(Path, checked(path, format, files, os.path.isfile, _is_empty)))


def _is_empty(file: str) -> bool:
    return os.path.isfile(file) and os.path.getsize(file) == 0


def checked(
    path: str,
    format: Format,
    files: list[str],
    is_file: Callable[[str], bool],
    is_empty: Callable[[str], bool],
) -> list[str]:
    """The files in the order of reading. A Megatron set is given by its .idx."""
    if format == "megatron":
        files = list({_index_of(file, is_file) for file in files})
    files.sort(key=lambda file: file.split(os.sep))
    if format not in TEXT_FORMATS:
        for file in files:
            if file.lower().endswith(COMPRESSIONS):
                raise InputError(f"cannot read {file} while it is compressed. Decompress it.")
    if all(map(is_empty, files)):
        what = f"{files[0]} is" if len(files) == 1 else f"every file of {path} is"
        raise InputError(f"{what} empty. Give a file with text in it.")
    return files


def readable_format(file: str) -> Format:
    if format := format_of(file):
        return format
    raise InputError(
        f"cannot read {extension(file)} files ({file}). "
        "Unpack or export it to plain text, JSON Lines, CSV or Parquet."
    )


def choose(
    path: str, files: list[str], format: Format | None, is_folder: bool
) -> tuple[Format, list[str]]:
    if not files:
        raise InputError(f"there are no data files in {path}. Correct the path.")
    groups: dict[Format | None, list[str]] = {}
    for file in files:
        groups.setdefault("zarr" if file.endswith(os.sep) else format_of(file), []).append(file)
    if format:
        if format in groups:
            return format, groups[format]
        # `format` also names what the extensions do not, as for part-00000 or a glob of *.txt.
        if len(groups) == 1 and ("text" in groups or not is_folder):
            return format, files
        raise InputError(
            f"there are no {format} files in {path}, only {_describe(groups)}. "
            "Correct `format`, or pick the files with a glob."
        )
    for found, shards in groups.items():
        if found and found not in TEXT_FORMATS:
            others = set(files).difference(shards)
            few = len(others) <= _FEW_SIDE_FILES + len(shards)
            if few and all(file.lower().endswith(_METADATA) for file in others):
                return found, shards
    if len(groups) > 1:
        raise InputError(
            f"{path} has files of several formats: {_describe(groups)}. "
            "Pick one with a glob, or with `format`."
        )
    return readable_format(min(files)), files


def _describe(groups: dict[Format | None, list[str]]) -> str:
    return ", ".join(
        f"{len(files)} {format or 'unreadable'} (such as {Path(min(files)).name})"
        for format, files in sorted(groups.items(), key=lambda group: group[0] or "~")
    )


def megatron_pair(file: str) -> tuple[str, str]:
    """The .bin and the .idx of the set that a file belongs to."""
    prefix, suffix = os.path.splitext(file)
    if suffix.lower() not in (".bin", ".idx"):
        raise InputError(f"{file} is not a Megatron set's .bin or .idx. Give one, uncompressed.")
    data, index = (".BIN", ".IDX") if suffix.isupper() else (".bin", ".idx")
    return prefix + data, prefix + index


def _index_of(file: str, is_file: Callable[[str], bool]) -> str:
    for part in (pair := megatron_pair(file)):
        if not is_file(part):
            raise InputError(
                f"there is no {part}. A Megatron set needs its .bin and its .idx side by side."
            )
    return pair[1]


def _nothing_at(path: str) -> str:
    folder, name = os.path.split(path)
    if has_magic(name) or (has_magic(folder) and not os.path.isdir(folder)):
        return f"no data file matches {path}. Correct the pattern."
    try:
        near = closest(name, os.listdir(folder)[:1000])
    except OSError:
        near = None
    return f"there is no file {path}. " + (f"Did you mean {near}?" if near else "Correct the path.")


def list_glob(pattern: str) -> Iterator[str]:
    """The files that match, and the files in each folder that matches."""
    root = next(folder for folder in Path(pattern).parents if os.path.isdir(folder))
    rest = Path(pattern).relative_to(root)
    matches = {match.rstrip(os.sep) for match in glob(str(rest), root_dir=root, recursive=True)}
    named = {part for part in rest.parts if not has_magic(part)}
    for match in matches:
        parts = match.split(os.sep)
        if any(is_clutter(part) and part not in named for part in parts):
            continue
        if any(os.sep.join(parts[:depth]) in matches for depth in range(1, len(parts))):
            continue  # listed with its folder
        path = os.path.join(root, match)
        yield from list_folder(path) if os.path.isdir(path) else _list_file(path)


def list_folder(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """A folder's files, recursively. A Zarr store is one item, marked by a final separator."""
    if (real := os.path.realpath(folder)) in above:
        return  # a symbolic link to a parent folder
    if folder.lower().endswith(".zarr") or any(
        os.path.exists(os.path.join(folder, marker)) for marker in ZARR_MARKERS
    ):
        yield folder + os.sep
        return
    try:
        entries = {entry.name: entry for entry in os.scandir(folder)}
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}.") from None
    subfolders = (entry.path for entry in entries.values() if entry.is_dir())
    if (shards := saved_dataset(folder, list(entries), subfolders)) is not None:
        yield from shards
        return
    for name, entry in entries.items():
        if is_clutter(name):
            continue
        if entry.is_dir():
            yield from list_folder(entry.path, (*above, real))
        elif entry.is_file():  # known from the listing, without another system call
            yield entry.path
        else:
            yield from _list_file(entry.path)


def _list_file(path: str) -> list[str]:
    if not os.path.exists(path):
        raise InputError(
            f"{path} is a link to a file that is missing. Fetch it or remove the link."
        )
    return [path] if os.path.isfile(path) else []


def saved_dataset(folder: str, names: list[str], subfolders: Iterable[str]) -> list[str] | None:
    """`save_to_disk`'s shards, without the files that `map` caches. None for another folder."""
    if "dataset_dict.json" in names:
        splits = sorted(path for path in subfolders if os.path.basename(path)[0] != ".")
        raise InputError(f"{folder} holds a dataset's splits. Give one of {', '.join(splits)}.")
    if "state.json" not in names or "dataset_info.json" not in names:
        return None
    shards = [shard for shard in map(_SAVED_SHARD.fullmatch, names) if shard]
    if {int(shard[1] or 1) for shard in shards} != {len(shards)}:
        raise InputError(
            f"the dataset in {folder} lacks shards, or has some of an earlier one. "
            "Save or copy it again, to an empty folder."
        )
    return [os.path.join(folder, shard[0]) for shard in shards]
