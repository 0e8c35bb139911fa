"""Atomic, fsynced writes, which survive a crash of the machine."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def create_synced(path: Path) -> Iterator[BinaryIO]:
    """A new file in place of whatever has that name, a link included. Fsynced on exit."""
    path.unlink(missing_ok=True)
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_durably(path: Path, content: bytes) -> None:
    partial = path.with_suffix(".partial")
    with create_synced(partial) as file:
        file.write(content)
    partial.replace(path)
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """A created or renamed file survives a crash only after its folder has been synced."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
