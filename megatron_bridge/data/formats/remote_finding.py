"""Resolves a source's URL to objects of one format, as `finding` does for the same files."""

import fnmatch
import os
from collections.abc import Iterable, Iterator
from glob import has_magic
from itertools import takewhile

from megatron_bridge.config.sections.sources import Format
from megatron_bridge.data.formats import finding
from megatron_bridge.data.remote_file import RemoteFile
from megatron_bridge.errors import InputError
from megatron_bridge.storage.object_store import ObjectStore, StoredObject

_Tree = dict[str, "_Tree | None"]
"""A folder's entries by name. An object is None."""


class _Bucket:
    """Remembers the objects that it has seen, by their URLs."""

    def __init__(self, url: str) -> None:
        self._store = ObjectStore("/".join(url.split("/")[:3]))
        self._seen: dict[str, StoredObject] = {}

    def has(self, url: str) -> bool:
        if url not in self._seen and (key := self._key(url)):
            try:
                self._seen[url] = self._store.describe(key)
            except FileNotFoundError:
                return False
        return url in self._seen

    def size(self, url: str) -> int:
        return self._seen[url].size

    def file(self, url: str, *beside: str) -> RemoteFile:
        return RemoteFile(self._store, tuple(self._seen[each] for each in (url, *beside)))

    def tree(self, folder: str) -> _Tree:
        root: _Tree = {}
        for found in self._store.objects(self._key(folder)):
            self._seen[url := f"{self._store.url}/{found.key}"] = found
            if url == folder or url.endswith("_$folder$"):  # empty objects that mark a folder
                continue
            *above, name = url.removeprefix(f"{folder}/").split("/")
            entries = root
            for part in above:
                entries[part] = below = entries.get(part) or {}
                entries = below
            entries.setdefault(name, None)
        return root

    def _key(self, url: str) -> str:
        return url.removeprefix(self._store.url).removeprefix("/")


def find_objects(url: str, format: Format | None) -> tuple[Format, list[RemoteFile]]:
    """The format and the objects of a URL: an object, a folder, a glob or a prefix."""
    bucket = _Bucket(url)
    format, urls = _find(bucket, url, format)
    urls = finding.checked(url, format, urls, bucket.has, lambda each: not bucket.size(each))
    if format == "megatron":
        return format, [bucket.file(each, finding.megatron_pair(each)[0]) for each in urls]
    return format, [bucket.file(each) for each in urls]


def _find(bucket: _Bucket, url: str, format: Format | None) -> tuple[Format, list[str]]:
    is_object = bucket.has(url)
    tree = {} if is_object and bucket.size(url) else bucket.tree(url)
    if format == "megatron" or not (format or is_object or tree):
        pair = [each for each in (f"{url}.idx", f"{url}.bin") if bucket.has(each)]
        if pair:
            return "megatron", pair
    if tree:
        return finding.choose(url, list(_list_folder(url, tree)), format, is_folder=True)
    if is_object:
        return format or finding.readable_format(url), [url]
    if not has_magic(url):
        raise InputError(f"there is no object or folder {url}. Correct the URL.")
    parts = url.split("/")
    root = "/".join(literal := list(takewhile(lambda part: not has_magic(part), parts)))
    tree, pattern = bucket.tree(root), parts[len(literal) :]
    for each in pattern, [*pattern[:-1], f"{pattern[-1]}.idx"]:
        if urls := set(_list_glob(root, tree, each)):
            return finding.choose(url, list(urls), format, is_folder=False)
    raise InputError(f"no data file matches {url}. Correct the pattern.")


def _list_glob(url: str, tree: _Tree | None, pattern: list[str]) -> Iterator[str]:
    if not pattern:
        yield from [url] if tree is None else _list_folder(url, tree)
        return
    if tree is None:
        return
    first, *rest = pattern
    if first == "**":
        yield from _list_glob(url, tree, rest)
        rest = pattern
    for name, entry in tree.items():
        if fnmatch.fnmatchcase(name, first) and (name == first or not finding.is_clutter(name)):
            yield from _list_glob(f"{url}/{name}", entry, rest)


def _list_folder(url: str, tree: _Tree) -> Iterable[str]:
    if url.lower().endswith(".zarr") or tree.keys() & finding.ZARR_MARKERS:
        raise InputError(
            f"{url} is a Zarr store, which cannot be read from a URL. "
            "Copy it to a local folder, or upload it as one .zarr.zip."
        )
    folders = [os.path.join(url, name) for name, entry in tree.items() if entry]
    if (shards := finding.saved_dataset(url, list(tree), folders)) is not None:
        return shards
    entries = ((name, entry) for name, entry in tree.items() if not finding.is_clutter(name))
    return [each for name, entry in entries for each in _list_glob(f"{url}/{name}", entry, [])]
