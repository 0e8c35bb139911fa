"""The lock by which a job owns a run's folder, and the checks that it still does."""

import errno
import fcntl
import logging
import os
import secrets
import socket
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from megatron_bridge.errors import InputError

LOCK, MARK = ".lock", ".owner"

# A network file system may take a moment to show what another node has written.
_VISIBILITY_SECONDS = 5.0
_LONGEST_MARK = 1000

_log = logging.getLogger(__name__)


class Ownership:
    """The main rank locks `.lock`, and writes in `.owner` a mark that no other job has.

    The lock keeps a second job out. The mark tells any rank whether the folder at this path is the
    one that was locked, even where locks do not reach across nodes. It has a file of its own,
    because on SMB nobody else can read a locked one.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock: BinaryIO | None = None
        self.mark: bytes | None = None
        """Set by `write_mark` on the main rank, which hands it to the others."""

    def lock(self) -> str | None:
        """Lock the folder, or return who holds the lock. The lock ends with its process."""
        path = self._folder / LOCK
        with suppress(FileNotFoundError):
            if not stat.S_ISREG(path.lstat().st_mode):
                path.unlink()
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        lock = self._lock = open(descriptor, "r+b", buffering=0)  # noqa: SIM115
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EWOULDBLOCK, errno.EACCES):
                holder = ""
                with suppress(OSError):
                    holder = lock.readline(_LONGEST_MARK).decode(errors="replace").strip()
                self.release()
                return holder or "another process"
            _log.warning("%s cannot be locked (%s). Start no second job in it.", path.parent, error)
        if os.fstat(descriptor).st_nlink > 1:  # shared with a copy of the run, or any other file
            path.unlink()
            self.release()
            return self.lock()
        lock.write(f"process {os.getpid()} on {socket.gethostname()}\n".encode())
        lock.truncate()  # only now, so that a full disk still has the old block
        return None

    def write_mark(self) -> None:
        mark = f"{secrets.token_hex(16)}\n".encode()
        _write(self._folder / MARK, mark)
        self.mark = mark

    def release(self) -> None:
        if self._lock is not None:
            self._lock.close()
            self._lock = None

    def is_lost(self) -> bool:
        """Whether the folder that this job claimed has been moved, deleted or taken over."""
        try:
            return self.mark is not None and _read(self._folder / MARK) != self.mark
        except OSError as error:  # any other error may pass, and says nothing about the owner
            return error.errno in (errno.ENOENT, errno.ENOTDIR)

    def check(self) -> None:
        if self.is_lost():
            raise self.loss()

    def loss(self) -> InputError:
        return InputError(
            f"{self._folder} is not this job's folder any more: it was moved or deleted, or "
            "another job has started in it. This job ends without changing it. To go on, start "
            "again with run_dir set to where the run is."
        )

    @contextmanager
    def showing_checkpoints(self) -> Iterator[None]:
        """On the main rank. Marks `checkpoints/` as well, if that lies on another file system."""
        assert self.mark is not None
        probe = self._probe()
        try:
            if probe is not None:
                _write(probe, self.mark)
            yield
        finally:
            if probe is not None:
                probe.unlink(missing_ok=True)

    def unshared_folder(self) -> Path | None:
        """The folder in which this rank does not see the main rank's mark, if there is one."""
        deadline = time.monotonic() + _VISIBILITY_SECONDS
        if not self._appears(self._folder / MARK, deadline):
            return self._folder
        probe = self._probe()
        return probe.parent if probe and not self._appears(probe, deadline) else None

    def _probe(self) -> Path | None:
        checkpoints = self._folder / "checkpoints"
        is_elsewhere = checkpoints.is_symlink() or checkpoints.is_mount()
        return checkpoints / ".shared" if is_elsewhere else None

    def _appears(self, path: Path, deadline: float) -> bool:
        while True:
            with suppress(OSError):
                if _read(path) == self.mark:
                    return True
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
            for folder in reversed(path.parents):
                with suppress(OSError):
                    os.scandir(folder).close()  # on NFS, this refreshes the cached names


def _write(path: Path, mark: bytes) -> None:
    path.unlink(missing_ok=True)  # it may be a link
    with path.open("xb") as file:
        file.write(mark)


def _read(path: Path) -> bytes:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.read(descriptor, _LONGEST_MARK)
    finally:
        os.close(descriptor)
