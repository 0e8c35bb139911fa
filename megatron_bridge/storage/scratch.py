"""Temporary files and folders beside their destination, and the removal of a killed writer's.

The writer of `.NAME.ID.partial` holds a lock on `.NAME.ID.lock`, which names its host. The system
frees that lock when the process ends, however that happens.
"""

import errno
import fcntl
import os
import re
import secrets
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_SCRATCH = re.compile(r"(?P<stem>\.(?P<name>.+)\.[0-9a-f]{8})\.(lock|partial|replaced)", re.DOTALL)
# torch's profiler writes under the name that it is given plus `.tmp`.
_SUFFIXES = (".partial", ".partial.tmp", ".replaced", ".lock")
_SIGNATURE = "megatron-hooks on "
# A lock may not be visible on other hosts, so their writers count as dead only after this silence.
_IDLE_SECONDS = 3600


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """Yields an unused name, to create and then rename to `path`. What is left of it is removed.

    So is anything that the caller has moved to that name with the suffix `.replaced`.
    """
    _remove_abandoned(path)
    stem = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    with open(f"{stem}.lock", "x", encoding="utf-8") as lock:
        try:
            with suppress(OSError):  # a file system without locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            print(_SIGNATURE + socket.gethostname(), file=lock, flush=True)
            yield Path(f"{stem}.partial")
        finally:
            _remove(stem)


def _remove_abandoned(path: Path) -> None:
    with suppress(OSError):
        found = filter(None, map(_SCRATCH.fullmatch, os.listdir(path.parent)))
        for stem, name in {each.group("stem", "name") for each in found}:
            with suppress(OSError):
                if _is_abandoned(path.parent / stem, is_for_path=name == path.name):
                    _remove(path.parent / stem)


def _is_abandoned(stem: Path, is_for_path: bool) -> bool:
    try:
        descriptor = os.open(f"{stem}.lock", os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        return is_for_path  # the first release took no lock
    with open(descriptor, "rb", buffering=0) as lock:
        owner = (lock.read(300) or b"").decode(errors="replace").strip()
        if not (owner.startswith(_SIGNATURE) or (is_for_path and not owner)):
            return False
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.EWOULDBLOCK, errno.EACCES) and _is_idle(stem)
    return owner == _SIGNATURE + socket.gethostname() or _is_idle(stem)


def _is_idle(stem: Path) -> bool:
    places = [place for place in _places(stem) if place.exists()]
    places += [each for place in places if place.is_dir() for each in place.iterdir()]
    return all(time.time() - place.lstat().st_mtime > _IDLE_SECONDS for place in places)


def _remove(stem: Path) -> None:
    for place in _places(stem):
        shutil.rmtree(place, ignore_errors=True)  # which follows no link
        with suppress(OSError):
            place.unlink()


def _places(stem: Path) -> list[Path]:
    return [Path(f"{stem}{suffix}") for suffix in _SUFFIXES]
