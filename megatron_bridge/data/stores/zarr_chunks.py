"""Notices when the chunk files of a Zarr array change under a run.

Zarr would read a new chunk without a sign, and a deleted one as zeros. An array may have millions
of chunks, so only its folders are recorded, and each chunk is judged by its times when it is read.
"""

import itertools
import os
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron_bridge.data.files import changed_under_the_job, warn_of_new_times
from megatron_bridge.errors import InputError


class ZarrFolder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._folders, self._files = _survey(path)
        # Zarr writes a chunk by renaming, which updates its folder's modification time.
        self.last_change = max((status.st_mtime_ns for status in self._folders.values()), default=0)
        self._opened_at = _now(self._folders)
        self._is_comparing = False

    def check(self, array: Any, start: int, stop: int, looks_same: Callable[[], bool]) -> None:
        """Call this after reading `array[start:stop]`. `looks_same` compares some of its tokens."""
        for key in () if self._is_comparing else _chunk_keys(array, start, stop):
            path = self._path / array.path / key
            chunk = _status(path)
            if not self._is_unchanged(path, chunk):
                if not self._has_only_new_times(looks_same):
                    how = "was changed" if chunk else "was deleted, or its folder changed,"
                    raise changed_under_the_job(path, how)
                warn_of_new_times(path)

    def _has_only_new_times(self, looks_same: Callable[[], bool]) -> bool:
        """As after `touch`, `chmod` or a backup. Later changes are judged from here on."""
        folders, files = _survey(self._path)
        now = _now(folders)
        self._is_comparing = True
        try:
            if files is None or files != self._files or not looks_same():
                return False
        except InputError:
            return False
        finally:
            self._is_comparing = False
        self._folders, self._opened_at = folders, now
        return True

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
        # A writer can restore the mtime, but not the ctime. An older store may have been moved in.
        is_same_folder = has_same_files or was is None or was.st_ino == now.st_ino
        return is_same_folder and chunk.st_ctime_ns <= self._opened_at


def _survey(path: Path) -> tuple[dict[str, os.stat_result], int | None]:
    """Each folder's status, and a checksum of all names and inodes unless a link hides some."""
    folders, checksum, has_links = {}, 0, False
    waiting = [str(path)]
    while waiting:
        with suppress(OSError), os.scandir(folder := waiting.pop()) as entries:
            folders[folder] = os.stat(folder)
            for entry in entries:
                checksum += zlib.crc32(os.fsencode(f"{entry.path} {entry.inode()}"))
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)
                else:
                    has_links |= entry.is_dir()
    return folders, None if has_links else checksum


def _now(folders: dict[str, os.stat_result]) -> int:
    """The file server's clock may be ahead of ours."""
    return max([time.time_ns(), *(status.st_ctime_ns for status in folders.values())])


def _chunk_keys(array: Any, start: int, stop: int) -> Iterator[str]:
    height, *widths = array.shards or array.chunks
    rows = range(start // height, -(-min(stop, array.shape[0]) // height))
    columns = [range(-(-n // width)) for n, width in zip(array.shape[1:], widths, strict=True)]
    return map(array.metadata.encode_chunk_key, itertools.product(rows, *columns))


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
