"""Builds an entry in a folder of its own, and moves it into place. It is safe without locks.

A lock only saves a second process the work. On NFS with `nolock` and Lustre with `localflock` it
does not reach other nodes, and some file systems have none.
"""

import fcntl
import hashlib
import os
import re
import secrets
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from megatron_bridge.data.cache.checksums import INDEX

# Nobody can ask whether another node's process is alive, so its work has to be idle this long.
_IDLE_SECONDS = 6 * 3600
# A smaller entry is quicker to build than to sync, and its checksums show what a crash has torn.
_UNSYNCED_BYTES = 1 << 18
_SCRATCH = re.compile(r"[0-9a-f]{32}(\.(?P<host>\w+)-(?P<pid>\d+)-\w+)?\.partial")


class Busy(Exception):
    """Another process holds the lock."""


@contextmanager
def locked(place: Path, wait: bool) -> Iterator[None]:
    """Goes on without the lock where there is none. filelock would fail, or leave a stale one."""
    with ExitStack() as stack:
        try:
            place.parent.mkdir(parents=True, exist_ok=True)
            flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
            descriptor = os.open(place.with_suffix(".lock"), flags, 0o666)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a fork may hold a copy
        except BlockingIOError:
            raise Busy from None
        except OSError:
            pass
        yield


@contextmanager
def scratch_folder(place: Path) -> Iterator[Path]:
    folder = _scratch_name(place)
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def commit(scratch: Path, place: Path) -> bool:
    """Rename the folder to `place`. False if something is there already."""
    _sync_files(scratch)
    if not place.is_dir():
        with suppress(OSError):  # a folder that has just arrived is safe from this
            place.unlink()
    try:
        scratch.rename(place)
    except OSError:
        if place.is_dir():
            return False
        raise
    # The first release builds there, and could not commit that work any more.
    shutil.rmtree(place.with_suffix(".partial"), ignore_errors=True)
    return True


def replace_files(scratch: Path, place: Path) -> None:
    """One at a time, and the index last, so that the entry's other readers never miss a file."""
    _sync_files(scratch)
    for path in sorted(scratch.iterdir(), key=lambda path: path.name == INDEX):
        shutil.rmtree(place / path.name, ignore_errors=True)  # only if it has become a folder
        path.replace(place / path.name)


def remove_abandoned(cache: Path) -> None:
    """Remove the scratch folders of processes that were killed."""
    with suppress(OSError):
        for match in filter(None, map(_SCRATCH.fullmatch, os.listdir(cache))):
            with suppress(OSError):
                if _is_abandoned(folder := cache / match[0], match["host"], match["pid"]):
                    # Renamed first: if its owner does wake up, it cannot commit half a folder.
                    shutil.rmtree(folder.rename(_scratch_name(folder)))


def _sync_files(folder: Path) -> None:
    paths = list(folder.iterdir())
    if sum(path.stat().st_size for path in paths) > _UNSYNCED_BYTES:
        for path in paths:
            with path.open("ab") as file:
                os.fsync(file.fileno())


def _is_abandoned(folder: Path, host: str | None, pid: str | None) -> bool:
    if pid and host == _host():
        try:
            return bool(psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE)
        except psutil.Error:  # another user's process may be hidden
            return not psutil.pid_exists(int(pid))
    written = max(path.lstat().st_mtime for path in [folder, *folder.iterdir()])
    return time.time() - written > _IDLE_SECONDS


def _scratch_name(place: Path) -> Path:
    owner = f"{_host()}-{os.getpid()}-{secrets.token_hex(4)}"
    return place.with_name(f"{place.name.partition('.')[0]}.{owner}.partial")


def _host() -> str:
    """Shared by processes that see each other's ids. Containers may share a host name."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text()]
        parts += [os.readlink("/proc/self/ns/pid")]
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]
