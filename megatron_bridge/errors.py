"""Errors that the user can mend. The command prints them without a traceback."""

import difflib
import importlib.metadata
import importlib.util
import shlex
import shutil
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Literal


class InputError(ValueError):
    """A recipe, file or argument is wrong. The message says what to change."""


class RecipeError(InputError):
    """Everything that is wrong with a recipe, one problem a line."""

    problems: tuple[str, ...]
    """Each starts with its key, if it has one."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        lines = "".join(f"\n  - {problem}" for problem in self.problems)
        return f"the recipe has {len(self.problems)} problems:{lines}"


def closest(word: str, choices: Iterable[str], cutoff: float = 0.7) -> str | None:
    """The choice that `word` most likely misspells, if any is near."""
    by_spelling = {choice.lower(): choice for choice in choices}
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
    """What a library's error says, without the details below, to quote in a message."""
    return str(error).strip().partition("\n")[0].rstrip(".")


def some_of(names: Collection[str]) -> str:
    return ", ".join(list(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def refuse(problems: list[str]) -> None:
    """For a pydantic validator, which reports each line under the key that it checks."""
    if problems:
        raise ValueError("\n".join(problems))


LOST_CONNECTION = "lost the connection to another rank"

_ECHO = "Another rank met this failure, or its cause, first."
_SIGNS = ("closed by peer", "reset by peer", "remote process exited", "Broken pipe")
_TRANSPORTS = ("gloo", "nccl")


class SaveError(RuntimeError):
    """A checkpoint could not be written. Earlier ones are intact."""


def mark_as_echo(error: BaseException) -> None:
    error.add_note(_ECHO)


def is_echo(error: BaseException) -> bool:
    return _ECHO in getattr(error, "__notes__", ())


def is_lost_connection(error: BaseException | None) -> bool:
    while error is not None:
        text = str(error)
        if any(sign in text for sign in _SIGNS) and any(t in text.lower() for t in _TRANSPORTS):
            return True
        error = error.__cause__
    return False


def ending_by(error: BaseException) -> tuple[Literal["interrupted", "failed"], str]:
    """The state and the reason of a run that this error has ended."""
    if isinstance(error, KeyboardInterrupt):
        return "interrupted", "Ctrl-C, without a save"
    reason = LOST_CONNECTION if is_lost_connection(error) else str(error)
    return "failed", reason or type(error).__name__


_DISTRIBUTION = "megatron-bridge-hooks"


def install_command(extra: str) -> str:
    """For this very Python, from any folder. What is no extra of ours is taken as a requirement.

    It names what the extra requires, because this project is on no index to be asked for.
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
