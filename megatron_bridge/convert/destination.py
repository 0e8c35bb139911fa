"""Creates an export's folder atomically, and never overwrites the user's files."""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from megatron_bridge.errors import InputError, SaveError
from megatron_bridge.storage.durable import sync_folder
from megatron_bridge.storage.json_files import read_json
from megatron_bridge.storage.links import refuse_links
from megatron_bridge.storage.scratch import scratch_beside

_RECEIPT = ".export.json"
_BYTES_TO_CHECK = 1 << 20


def check_destination(out: Path, run_dir: Path | None = None) -> None:
    """`out` must be new, empty, or an unchanged export that the run in `run_dir` wrote."""
    if run_dir is not None:
        refuse_links(out, run_dir)
    out = out.resolve()
    nearest = next(path for path in (out, *out.parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, not a folder. Export to another place.")
    if nearest == out:
        if any(out.iterdir()) and not (run_dir and _is_untouched(out, run_dir)):
            whose = "that this run did not export, or that have changed" if run_dir else "already"
            raise InputError(f"{out} holds files {whose}. Move them, or export to another place.")
        if os.path.ismount(out) or out == Path.cwd():
            raise InputError(f"{out} cannot be replaced. Export to a new folder inside it.")
        nearest = out.parent
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"you may not write in {nearest}. Export to another place.")


@contextmanager
def new_folder(out: Path, run_dir: Path | None = None) -> Iterator[Path]:
    """Yields a temporary folder to fill, and then renames it to `out`."""
    out = out.resolve()
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with scratch_beside(out) as partial:
            partial.mkdir()
            yield partial
            if run_dir is not None:
                (partial / _RECEIPT).write_text(json.dumps(_receipt(partial, run_dir)))
            _make_durable(partial)
            check_destination(out, run_dir)  # again, since the writing may have taken long
            _move_in(partial, out)
    except OSError as error:
        raise SaveError(f"could not write {out}: {error}") from error


def write_json(path: Path, values: object) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")


def _make_durable(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors makes its files private
        with path.open("rb") as file:
            os.fsync(file.fileno())
    sync_folder(folder)


def _move_in(partial: Path, out: Path) -> None:
    if (out / _RECEIPT).exists():
        out.rename(partial.with_suffix(".replaced"))
    partial.rename(out)  # fails if a file has appeared in `out` since the check
    sync_folder(out.parent)


def _is_untouched(out: Path, run_dir: Path) -> bool:
    with suppress(OSError, ValueError):
        return bool(read_json(out / _RECEIPT) == _receipt(out, run_dir))
    return False


def _receipt(folder: Path, run_dir: Path) -> dict[str, object]:
    """Identifies an export's files and run. The run's path is relative, so both can be moved."""
    files = {}
    for path in filter(Path.is_file, folder.rglob("*")):
        if path != folder / _RECEIPT:
            with path.open("rb") as file:
                checksum = zlib.crc32(file.read(_BYTES_TO_CHECK))
            files[str(path.relative_to(folder))] = [path.stat().st_size, checksum]
    return {"run": os.path.relpath(run_dir.resolve(), folder), "files": files}
