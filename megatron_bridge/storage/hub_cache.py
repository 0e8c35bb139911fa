"""Spares the Hugging Face hub: the local cache comes first, and then one rank of a node asks."""

import hashlib
import json
import os
import socket
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def turn_on_this_node(subject: str) -> Iterator[None]:
    """Waits for the other ranks of this node that ask the hub about `subject`."""
    from filelock import FileLock

    name = _digest(json.dumps([socket.gethostname(), os.getuid(), subject]))
    with ExitStack() as held:
        with suppress(OSError):  # without a lock every rank asks, which is only slower
            held.enter_context(FileLock(Path(tempfile.gettempdir(), f"megatron-hooks-{name}.lock")))
        yield


def cache_first(
    identity: Sequence[str | None], load: Callable[[bool], T], outline: Callable[[T], str]
) -> T:
    """For a library that asks the hub at every load. `load(True)` reads only the cache.

    A cache that is half filled may load without an error, and give something else. So a load with
    the hub leaves a receipt of its result's `outline`, which a load without it must match.
    """
    from huggingface_hub import constants

    subject = json.dumps(list(identity))
    receipt = Path(constants.HF_ASSETS_CACHE, "megatron-hooks", _digest(subject))

    def read_receipt() -> str | None:
        with suppress(OSError):
            return receipt.read_text()
        return None

    def from_cache(expected: str | None) -> T | None:
        with suppress(Exception):  # whatever is wrong with the cache, the hub may mend it
            if expected is not None and _digest(outline(cached := load(True))) == expected:
                return cached
        return None

    if constants.HF_HUB_OFFLINE:
        return load(True)
    if (found := from_cache(read_receipt())) is not None:
        return found
    with turn_on_this_node(subject):
        if (found := from_cache(read_receipt())) is not None:  # another rank had its turn
            return found
        loaded = load(False)
        with suppress(OSError):  # the cache may be read-only
            receipt.parent.mkdir(parents=True, exist_ok=True)
            receipt.write_text(_digest(outline(loaded)))
        return loaded


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
