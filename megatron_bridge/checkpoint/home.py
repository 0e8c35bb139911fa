"""What a job does to its run's checkpoints, wherever they are, and how it does that in a folder."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from megatron_bridge.checkpoint import commit
from megatron_bridge.checkpoint.files import new_file
from megatron_bridge.checkpoint.index import Index
from megatron_bridge.checkpoint.manifest import Manifest
from megatron_bridge.storage.locations import Location


class Destination(Protocol):
    """Where one save goes."""

    def write(self, file: str, pieces: Iterable[memoryview], size: int) -> None:
        """On each rank: its data file, of `size` bytes."""

    def commit(self, index: Index, manifest: Manifest) -> None:
        """On the main rank, once every rank has written."""

    def note_commit(self) -> None:
        """On the other ranks, once the main one has committed."""


class Checkpoints(Protocol):
    """All ranks ask for the same destinations, in the same order. The rest is the main rank's."""

    for_export: Location
    """A place for weights that are no checkpoint of the run."""

    def destination(self, path: Any) -> Destination: ...

    def amend(self, path: Any, changes: dict[str, Any]) -> None:
        """Atomically change some fields of a committed checkpoint's manifest."""

    def set_aside(self, path: Any, suffix: str) -> Location | None:
        """Take a checkpoint out of the run, by adding to its name. None if it has gone."""

    def remove(self, path: Any) -> None:
        """Remove what is not a committed checkpoint."""

    def discard(self, path: Any) -> None:
        """Remove what a failed save has left."""


@dataclass(frozen=True)
class LocalDestination:
    path: Path

    def write(self, file: str, pieces: Iterable[memoryview], size: int) -> None:
        folder = commit.partial_folder(self.path)
        folder.mkdir(parents=True, exist_ok=True)
        with new_file(folder / file) as opened:
            for piece in pieces:
                opened.write(piece)

    def commit(self, index: Index, manifest: Manifest) -> None:
        commit.commit(self.path, index, manifest)

    def note_commit(self) -> None:
        """The shared folder shows it."""


class LocalCheckpoints:
    def __init__(self, run_dir: Path) -> None:
        self.for_export: Location = run_dir / ".weights-to-export"

    def destination(self, path: Path) -> Destination:
        return LocalDestination(path)

    def amend(self, path: Path, changes: dict[str, Any]) -> None:
        commit.amend(path, changes)

    def set_aside(self, path: Path, suffix: str) -> Path | None:
        return commit.set_aside(path, suffix) if path.exists() or path.is_symlink() else None

    def remove(self, path: Path) -> None:
        commit.remove(path)

    def discard(self, path: Path) -> None:
        commit.remove(commit.partial_folder(path))
