"""Checks that all ranks share the run folder, by writing files in a scratch folder inside it."""

import os
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from megatron_bridge.doctor.timeouts import call_with_timeout, wait_until

# A network file system may take a moment to show what another node has written.
_VISIBILITY_SECONDS = 3.0
_REMOVAL_SECONDS = 60.0
_ADVICE = "Choose a folder on a shared file system, and mount it in any container."


def scratch_folder(run_dir: Path, job_id: str) -> Path:
    return run_dir / f".doctor-{job_id}"


def remove_scratch(run_dir: Path, job_id: str) -> None:
    scratch = scratch_folder(run_dir, job_id)
    call_with_timeout(_REMOVAL_SECONDS, lambda: shutil.rmtree(scratch, ignore_errors=True))


def make_scratch(scratch: Path) -> str | None:
    """Called on rank 0. Returns the problem, if there is one."""
    try:
        scratch.mkdir(parents=True)
    except OSError as error:
        return _cannot_write(scratch, error)
    return None


def write_marker(scratch: Path, rank: int) -> str | None:
    """Write this rank's file, if the rank sees the scratch folder. Returns the problem, if any."""
    if _unseen(scratch.parent, [scratch.name]):
        return f"{scratch.parent.absolute()} is not the folder that rank 0 sees. {_ADVICE}"
    try:
        with (scratch / f"rank-{rank}").open("w") as file:
            print(rank, file=file, flush=True)
            os.fsync(file.fileno())
    except OSError as error:
        return _cannot_write(scratch, error)
    return None


def find_missing_markers(scratch: Path, world_size: int) -> dict[int, str | None]:
    """Called on rank 0. In a container's overlay, a rank sees shared files but writes locally."""
    marks = {f"rank-{rank}": rank for rank in range(world_size)}
    problem = f"what it writes in {scratch.parent.absolute()} does not reach rank 0. {_ADVICE}"
    return {marks[name]: problem for name in _unseen(scratch, marks)}


def _unseen(folder: Path, names: Iterable[str]) -> set[str]:
    unseen = set(names)

    def sees_all() -> bool:
        with suppress(OSError):
            unseen.difference_update(os.listdir(folder))  # on NFS, this refreshes the cache too
        return not unseen

    wait_until(sees_all, time.monotonic() + _VISIBILITY_SECONDS)
    return unseen


def _cannot_write(scratch: Path, error: OSError) -> str:
    return f"cannot write in {scratch.parent.absolute()} ({error.strerror}). Choose another folder."
