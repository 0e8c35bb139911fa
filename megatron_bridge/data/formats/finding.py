"""From the path in a recipe to files of one format, by their names alone."""

import os
from pathlib import Path

from megatron_bridge.config.sections.sources import Format
from megatron_bridge.data.formats.listing import is_glob, list_folder, list_glob
from megatron_bridge.data.formats.names import TEXT_FORMATS, extension, format_of
from megatron_bridge.errors import InputError, closest
from megatron_bridge.storage.compression import COMPRESSIONS

_METADATA = (".json", ".txt", ".md", ".yaml", ".yml")
_FEW_SIDE_FILES = 8


def find_files(path: str, format: Format | None) -> tuple[Format, list[Path]]:
    """The format and the files of an absolute path: a file, a folder, a glob or a prefix."""
    path = str(Path(path))
    indexed = [path + suffix for suffix in (".idx", ".bin") if os.path.isfile(path + suffix)]
    if indexed and (format == "megatron" or (format is None and not os.path.exists(path))):
        format, files = "megatron", indexed
    elif os.path.isfile(path):
        format, files = format or _readable_format(path), [path]
    elif os.path.isdir(path):
        format, files = _choose(path, list(list_folder(path)), format)
    elif is_glob(path) and (files := list(list_glob(path)) or list(list_glob(path + ".idx"))):
        format, files = _choose(path, files, format)
    else:
        raise InputError(_nothing_at(path))
    if format == "megatron":
        files = list({_index_of(file) for file in files})
    files.sort(key=lambda file: file.split(os.sep))
    if format not in TEXT_FORMATS:
        for file in files:
            if file.lower().endswith(COMPRESSIONS):
                raise InputError(f"cannot read {file} while it is compressed. Decompress it.")
    if all(os.path.isfile(file) and os.path.getsize(file) == 0 for file in files):
        what = f"{files[0]} is" if len(files) == 1 else f"every file of {path} is"
        raise InputError(f"{what} empty. Give a file with text in it.")
    return format, [Path(file) for file in files]


def _readable_format(file: str) -> Format:
    if format := format_of(file):
        return format
    raise InputError(
        f"cannot read {extension(file)} files ({file}). "
        "Unpack or export it to plain text, JSON Lines, CSV or Parquet."
    )


def _choose(path: str, files: list[str], format: Format | None) -> tuple[Format, list[str]]:
    if not files:
        raise InputError(f"there are no data files in {path}. Correct the path.")
    groups: dict[Format | None, list[str]] = {}
    for file in files:
        groups.setdefault("zarr" if file.endswith(os.sep) else format_of(file), []).append(file)
    if format:
        if format in groups:
            return format, groups[format]
        # `format` also names what the extensions do not, as for part-00000 or a glob of *.txt.
        if len(groups) == 1 and ("text" in groups or not os.path.isdir(path)):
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
    return _readable_format(min(files)), files


def _describe(groups: dict[Format | None, list[str]]) -> str:
    return ", ".join(
        f"{len(files)} {format or 'unreadable'} (such as {Path(min(files)).name})"
        for format, files in sorted(groups.items(), key=lambda group: group[0] or "~")
    )


def _index_of(file: str) -> str:
    prefix, suffix = os.path.splitext(file)
    if suffix.lower() not in (".bin", ".idx"):
        raise InputError(f"{file} is not a Megatron set's .bin or .idx. Give one, uncompressed.")
    data, index = (".BIN", ".IDX") if suffix.isupper() else (".bin", ".idx")
    for part in (prefix + data, prefix + index):
        if not os.path.isfile(part):
            raise InputError(
                f"there is no {part}. A Megatron set needs its .bin and its .idx side by side."
            )
    return prefix + index


def _nothing_at(path: str) -> str:
    if is_glob(os.path.basename(path)) or (is_glob(path) and not os.path.isdir(Path(path).parent)):
        return f"no data file matches {path}. Correct the pattern."
    folder, name = os.path.split(path)
    try:
        near = closest(name, os.listdir(folder)[:1000])
    except OSError:
        near = None
    return f"there is no file {path}. " + (f"Did you mean {near}?" if near else "Correct the path.")
