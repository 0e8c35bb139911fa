"""Tells the user's code from the trainer's, and traces a hang or an error to a hook and a line."""

import functools
import json
import re
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from megatron_bridge.checkpoint.run_folder import read_status
from megatron_bridge.testing.verdict import Difference

_TRAINERS_PACKAGES = ("megatron_bridge", "megatron", "torch", "pydantic")
_INSTALLED = {"site-packages", "dist-packages"}
_FRAME = re.compile(r'File "(.+)", line (\d+),? in (\S+)')


def is_built_in(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "megatron_bridge"


def is_trainers_file(file: str) -> bool:
    """Whether the file is in the standard library, this package, or one of its main libraries."""
    path = Path(file)
    if path.is_relative_to(sysconfig.get_path("stdlib")) and not _is_installed(path):
        return True
    is_generated = file.startswith(("<frozen ", "<string>"))
    return is_generated or any(map(path.is_relative_to, _trainers_folders()))


def is_users_file(file: str) -> bool:
    # A Cython frame names its source as it was at build time, not where it is installed.
    is_python = file.endswith((".py", ">"))
    return is_python and not _is_installed(Path(file)) and not is_trainers_file(file)


def _is_installed(path: Path) -> bool:
    return not _INSTALLED.isdisjoint(path.parts)


@functools.cache
def _trainers_folders() -> list[str]:
    specs = [spec for name in _TRAINERS_PACKAGES if (spec := find_spec(name))]
    return [folder for spec in specs for folder in spec.submodule_search_locations or ()]


def explain_failure(error: Exception, run_dir: Path, nproc: int) -> Difference:
    """Read the watchdog's reports in `run_dir`, or else the traceback in `error`."""
    step = read_status(run_dir).get("step") or None
    reports = {
        int(path.stem.removeprefix("rank_")): path
        for path in run_dir.glob("failures/*/rank_*.json")
    }
    for rank, path in sorted(reports.items()):
        if (activity := json.loads(path.read_text()))["hook"]:
            return _hang(rank, activity, path.with_suffix(".txt").read_text(), step, nproc)
    if reports or isinstance(error, TimeoutError):
        detail = "No rank is inside a hook's handler."
        advice = "Look for a collective in a patch or a loss term that only some ranks make."
        return Difference(place="hang", step=step, detail=detail, advice=advice)
    text = str(error)
    blamed = re.findall(r"^(?:[\w.]+: )?(hook '(.+?)'(?: failed|,) in .*)", text, re.M)
    tracebacks = text.split("Traceback (most recent call last)")
    summary = text.splitlines()[-1] if len(tracebacks) > 1 else text
    detail, hook = blamed[-1] if blamed else (summary, None)
    # The last traceback first: one that a library caught earlier lacks the user's frames.
    for traceback in reversed(tracebacks):
        if line := _users_line(_FRAME.findall(traceback)[::-1]):
            detail += line
            break
    return Difference(place="error", step=step, hook=hook, detail=detail)


def _hang(
    rank: int, activity: dict[str, str], stacks: str, step: int | None, nproc: int
) -> Difference:
    frames = _FRAME.findall(stacks.rstrip().rpartition("\n\n")[2])  # the main thread comes last
    calls = [name for file, _, name in frames if file.endswith("distributed_c10d.py")]
    calls += ["run.gather" for *_, name in frames if name == "gather_for_hook"]
    detail = f"Rank {rank} is stuck in {activity['event']}{_users_line(frames)}."
    advice = ""
    if calls:
        detail += f" It waits in the collective {calls[-1]}, which not all {nproc} ranks make."
        advice = (
            "Make the call on every rank, not under `is_main` or in an event that only some ranks "
            "get. Or use run.log and the requests, which never wait."
        )
    return Difference(place="hang", step=step, hook=activity["hook"], detail=detail, advice=advice)


def _users_line(innermost_first: list[tuple[str, str, str]]) -> str:
    """The innermost frame in the user's files, or else the outermost in a third-party package."""
    foreign = [frame for frame in innermost_first if not is_trainers_file(frame[0])]
    if not foreign:
        return ""
    users = [frame for frame in foreign if is_users_file(frame[0])]
    file, line, function = users[0] if users else foreign[-1]
    # A class that was pickled by value has no file name.
    return f" ({function if file.startswith('<') else file}, line {line})"
