"""Whether every rank reads and writes the same run folder. All goes into one scratch folder."""

import os
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from megatron_bridge.doctor.timeouts import call_within, wait_until

# A network file system may take a moment to show what another node has written.
_PATIENCE_SECONDS = 3.0
_REMOVAL_SECONDS = 60.0
_ADVICE = "Choose a folder on a shared file system, and mount it in any container."


def scratch_folder(run_dir: Path, name: str) -> Path:
    return run_dir / f".doctor-{name}"


def remove_scratch(run_dir: Path, name: str) -> None:
    scratch = scratch_folder(run_dir, name)
    call_within(_REMOVAL_SECONDS, lambda: shutil.rmtree(scratch, ignore_errors=True))


def make_scratch(scratch: Path) -> str | None:
    """On rank 0. Like the other steps, it returns what is wrong."""
    try:
        scratch.mkdir(parents=True)
    except OSError as error:
        return _cannot_write(scratch, error)
    return None


def leave_mark(scratch: Path, rank: int) -> str | None:
    """A rank that does not see the scratch folder writes nothing."""
    if _unseen(scratch.parent, [scratch.name]):
        return f"{scratch.parent.absolute()} is not the folder that rank 0 sees. {_ADVICE}"
    try:
        with (scratch / f"rank-{rank}").open("w") as file:
            print(rank, file=file, flush=True)
            os.fsync(file.fileno())
    except OSError as error:
        return _cannot_write(scratch, error)
    return None


def find_marks(scratch: Path, world_size: int) -> dict[int, str | None]:
    """On rank 0. A container's overlay shows a rank our files, and keeps its own to itself."""
    marks = {f"rank-{rank}": rank for rank in range(world_size)}
    problem = f"what it writes in {scratch.parent.absolute()} does not reach rank 0. {_ADVICE}"
    return {marks[name]: problem for name in _unseen(scratch, marks)}


def _unseen(folder: Path, names: Iterable[str]) -> set[str]:
    unseen = set(names)

    def sees_all() -> bool:
        with suppress(OSError):
            unseen.difference_update(os.listdir(folder))  # on NFS, this refreshes the cache too
        return not unseen

    wait_until(sees_all, time.monotonic() + _PATIENCE_SECONDS)
    return unseen


def _cannot_write(scratch: Path, error: OSError) -> str:
    return f"cannot write in {scratch.parent.absolute()} ({error.strerror}). Choose another folder."
