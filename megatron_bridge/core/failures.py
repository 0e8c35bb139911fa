"""Failures of a run, and telling the rank that failed from those that only lost it."""

from typing import Literal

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
