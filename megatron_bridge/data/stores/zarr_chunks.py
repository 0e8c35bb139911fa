"""Notices when the chunk files of a Zarr array change under a run.

Zarr would read a new chunk without a sign, and a deleted one as zeros. An array may have millions
of chunks, so only its folders are recorded, and each chunk is judged by its times when it is read.
"""

import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_bridge.data.files import changed_under_the_job


class ZarrFolder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._folders: dict[str, os.stat_result] = {}
        self._permissions = None  # of the first file, which stands for all
        for folder, _, names in os.walk(path):
            self._folders[folder] = os.stat(folder)
            if names and not self._permissions and (file := _status(Path(folder, names[0]))):
                self._permissions = _permissions(file)
        statuses = self._folders.values()
        # Zarr writes a chunk by renaming, which updates its folder's modification time.
        self.last_change = max((status.st_mtime_ns for status in statuses), default=0)
        # The file server's clock may be ahead of ours.
        self._opened_at = max([time.time_ns(), *(status.st_ctime_ns for status in statuses)])

    def check(self, array: Any, start: int, stop: int) -> None:
        """Call this after reading `array[start:stop]`."""
        for key in _chunk_keys(array, start, stop):
            path = self._path / array.path / key
            chunk = _status(path)
            if not self._is_unchanged(path, chunk):
                how = "was changed" if chunk else "was deleted, or its folder changed,"
                raise changed_under_the_job(path, how)

    def _is_unchanged(self, path: Path, chunk: os.stat_result | None) -> bool:
        # Zarr stores no chunk that holds only the fill value, so a folder may be absent too.
        for folder in path.parents:
            was, now = self._folders.get(str(folder)), _status(folder)
            if was or now:
                break
        if now is None:
            return False
        # A folder behind a symbolic link was not recorded.
        has_same_files = (
            now.st_mtime_ns == was.st_mtime_ns if was else now.st_mtime_ns <= self._opened_at
        )
        if chunk is None:
            return has_same_files
        if chunk.st_ctime_ns <= self._opened_at:  # but an older store may have been moved here
            return has_same_files or was is None or was.st_ino == now.st_ino
        # A writer can restore the mtime, but not the ctime. chmod, chown and ln change it too.
        is_explained = chunk.st_nlink > 1 or _permissions(chunk) != self._permissions
        return has_same_files and is_explained and chunk.st_mtime_ns <= self._opened_at


def _chunk_keys(array: Any, start: int, stop: int) -> Iterator[str]:
    height, *widths = array.shards or array.chunks
    rows = range(start // height, -(-min(stop, array.shape[0]) // height))
    columns = [range(-(-n // width)) for n, width in zip(array.shape[1:], widths, strict=True)]
    return map(array.metadata.encode_chunk_key, itertools.product(rows, *columns))


def _permissions(status: os.stat_result) -> tuple[int, ...]:
    return status.st_mode, status.st_uid, status.st_gid


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
