"""The package's exceptions, and helpers to word and classify errors."""

import difflib
import errno
import importlib.metadata
import importlib.util
import re
import shlex
import shutil
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any, Literal

LOST_CONNECTION = "lost the connection to another rank"
NO_ANSWER = (
    "another rank gave no answer within parallel.distributed_timeout_minutes. It is stuck, or the "
    "network between the nodes is down"
)

_DISTRIBUTION = "megatron-bridge-hooks"
_SECONDARY_NOTE = "Another rank met this failure, or its cause, first."
_DISCONNECTED = re.compile("closed by peer|reset by peer|remote process exited|Broken pipe")
_TIMED_OUT = re.compile(r"Timed out waiting \d+ms for|Application timeout caused pair closure")
_TRANSPORT = re.compile("gloo|nccl", re.IGNORECASE)
# Other trainers' names, which are spelt more like the wrong one of ours than like the right one.
_PEERS_NAMES = {
    "hidden_dropout": "dropout",
    "attention_dropout": "dropout",
    "window_size": "sliding_window",
    "rope_theta": "rotary_base",
    "num_key_value_heads": "num_query_groups",
    "num_moe_experts": "num_experts",
    "layernorm_epsilon": "norm_epsilon",
    "on_train_step_start": "on_step_start",
    "on_train_step_end": "on_step_end",
    "on_train_batch_start": "on_step_start",
    "on_train_batch_end": "on_step_end",
}


class InputError(ValueError):
    """A recipe, file or argument is wrong. The message says what to change.

    The command prints it without a traceback.
    """


class RecipeError(InputError):
    """All the problems of a recipe, one per line."""

    problems: tuple[str, ...]
    """The messages. Each starts with the dotted key at fault, if there is one."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        lines = "".join(f"\n  - {problem}" for problem in self.problems)
        return f"the recipe has {len(self.problems)} problems:{lines}"


class RestartableError(InputError):
    """The next start mends the fault, so `--max-restarts` retries it."""


class SaveError(RuntimeError):
    """A checkpoint could not be written. Earlier checkpoints are intact."""


def closest(word: str, choices: Iterable[str], cutoff: float = 0.7) -> str | None:
    """The choice that `word` most likely misspells, or None if no choice is close."""
    by_spelling = {choice.lower(): choice for choice in choices}
    if (ours := _PEERS_NAMES.get(word, "")) in by_spelling:
        return by_spelling[ours]
    matches = difflib.get_close_matches(word.lower(), by_spelling, n=1, cutoff=cutoff)
    return by_spelling[matches[0]] if matches else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or else lists some of them."""
    choices = list(choices)
    if match := closest(word, choices):
        return f"Did you mean {match}?"
    more = ", ..." if len(choices) > 16 else "."
    return f"Choose from {', '.join(choices[:16])}{more}"


def first_line(error: BaseException) -> str:
    """The first line of a library's error, to quote in a message."""
    first, *others = str(error).strip().splitlines() or [""]
    if first.endswith(":") and others:  # the reason is on the next line
        first = f"{first} {others[0].strip()}"
    return first.rstrip(".")


def import_optional(module: str, purpose: object) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"reading {purpose} needs {module.partition('.')[0]} ({one_line(error)}). "
            f"Run: {install_command('datasets')}"
        ) from None


def one_line(error: BaseException) -> str:
    """A library's error message, shortened to one line for quoting."""
    return " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__


def some_of(names: Collection[object], limit: int = 3) -> str:
    shown = ", ".join(map(str, list(names)[:limit]))
    return f"{shown} and {len(names) - limit} more" if len(names) > limit else shown


def refuse(problems: list[str]) -> None:
    """Raise any `problems` from a pydantic validator. Each is reported under the validated key."""
    if problems:
        raise ValueError("\n".join(problems))


def sendable(error: InputError) -> InputError:
    """A copy for the other ranks, which says as much about whether a restart may help."""
    return (RestartableError if isinstance(error, RestartableError) else InputError)(str(error))


def mark_as_secondary(error: BaseException) -> None:
    """Mark an error as secondary: another rank hit it, or its cause, first."""
    error.add_note(_SECONDARY_NOTE)


def is_secondary(error: BaseException) -> bool:
    return _SECONDARY_NOTE in getattr(error, "__notes__", ())


def is_lost_connection(error: BaseException | None) -> bool:
    while error is not None:
        text = str(error)
        if _DISCONNECTED.search(text) and _TRANSPORT.search(text):
            return True
        error = error.__cause__
    return False


def is_gloo_timeout(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and bool(_TIMED_OUT.search(str(error)))


def is_disk_full(error: BaseException | None) -> bool:
    return _lack_of_space(error) is not None


def full_disk_error(error: BaseException, folder: object) -> InputError | None:
    """One plain message in place of an error whose cause is a full disk or quota, or else None."""
    cause = _lack_of_space(error)
    if cause is None or isinstance(error, InputError | SaveError):
        return None
    plain = InputError(
        f"the disk is full: cannot write {cause.filename or f'in {folder}'} ({cause.strerror}). "
        "Free some space, and run the same command again."
    )
    plain.__cause__ = cause
    return plain


def _lack_of_space(error: BaseException | None) -> OSError | None:
    while error is not None:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return error
        error = error.__cause__
    return None


def final_state_after(error: BaseException) -> tuple[Literal["interrupted", "failed"], str]:
    """The final state and reason of a run that `error` ended."""
    if isinstance(error, KeyboardInterrupt):
        return "interrupted", "Ctrl-C, without a save"
    if is_gloo_timeout(error):
        return "failed", NO_ANSWER
    reason = LOST_CONNECTION if is_lost_connection(error) else str(error)
    return "failed", reason or type(error).__name__


def install_command(extra: str) -> str:
    """The shell command that installs an extra into the running Python, from any folder.

    It lists the extra's requirements, because this project is not on a package index. A name that
    is not one of our extras is taken as a requirement itself.
    """
    if importlib.util.find_spec("pip") is None and shutil.which("uv"):
        installer = ["uv", "pip", "install", "--python", sys.executable]
    else:
        installer = [sys.executable, "-m", "pip", "install"]
    return shlex.join([*installer, *(_requirements(extra) or [extra])])


def _requirements(extra: str) -> list[str]:
    with suppress(importlib.metadata.PackageNotFoundError):  # a checkout that is not installed
        lines = (line.partition(";") for line in importlib.metadata.requires(_DISTRIBUTION) or ())
        return [
            requirement.strip()
            for requirement, _, marker in lines
            if marker.strip().replace("'", '"') == f'extra == "{extra}"'
        ]
    return []
