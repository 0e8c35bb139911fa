"""Downloads a source's objects into the cache. The ranks of a node share the work."""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from megatron_bridge.data.cache import folders
from megatron_bridge.data.cache.entries import Cache
from megatron_bridge.data.files import changed_under_the_job
from megatron_bridge.data.remote_file import RemoteFile
from megatron_bridge.storage.object_store import ObjectStore, Replaced, StoredObject, StoreError

_ANNOUNCED_BYTES = 1 << 28
_log = logging.getLogger(__name__)


def fetch(cache: Cache, files: Sequence[RemoteFile]) -> list[Path]:
    """The local copies. A rank first takes those that no other has begun, and then waits."""
    places = [cache.folder / _digest(file) for file in files]
    for wait in (False, True):
        for file, place in zip(files, places, strict=True):
            if not _is_whole(file, place):
                with suppress(folders.Busy), folders.locked(place, wait):
                    if not _is_whole(file, place):
                        _download(cache, file, place)
    return [place / file.name for file, place in zip(files, places, strict=True)]


def _digest(file: RemoteFile) -> str:
    return hashlib.sha256(json.dumps(["objects", file.version]).encode()).hexdigest()[:32]


def _is_whole(file: RemoteFile, place: Path) -> bool:
    with suppress(OSError):
        return all((place / Path(o.key).name).stat().st_size == o.size for o in file.objects)
    return False


def _download(cache: Cache, file: RemoteFile, place: Path) -> None:
    if (size := sum(each.size for each in file.objects)) > _ANNOUNCED_BYTES:
        _log.info("Downloading %s, %.1f GB", file, size / 1e9)
    with cache.writing(), folders.scratch_folder(place) as scratch:
        for each in file.objects:
            _copy(file.store, each, scratch / Path(each.key).name)
        if not (folders.commit(scratch, place) or _is_whole(file, place)):
            folders.replace_files(scratch, place)


def _copy(store: ObjectStore, source: StoredObject, path: Path) -> None:
    url = f"{store.url}/{source.key}"
    with path.open("wb") as copy:
        try:
            copy.writelines(store.stream(source.key, source.etag))
        except FileNotFoundError:
            raise changed_under_the_job(url, "was deleted or moved") from None
        except Replaced:
            raise changed_under_the_job(url, "was changed") from None
        if copy.tell() != source.size:
            raise StoreError(
                f"got {copy.tell():,} of the {source.size:,} bytes of {url}. Try again."
            )
        copy.flush()
        os.fsync(copy.fileno())  # only its size is checked later
