"""Telling the rank that failed from those that only lost it."""

_SIGNS = ("closed by peer", "reset by peer", "remote process exited", "Broken pipe")
_TRANSPORTS = ("gloo", "nccl")


def is_lost_connection(error: BaseException | None) -> bool:
    while error is not None:
        text = str(error)
        if any(sign in text for sign in _SIGNS) and any(t in text.lower() for t in _TRANSPORTS):
            return True
        error = error.__cause__
    return False
