"""How a command reports: notices, one message for bad input, and the exit status."""

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from megatron_bridge.config.errors import InputError
from megatron_bridge.launch.local import RankError

# torchrun ends every rank as soon as one exits, so the others wait for the first to speak.
_PATIENCE_SECONDS = 10.0


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        kind = "warning: " if record.levelno >= logging.WARNING else ""
        # Looked up now, since a live progress bar replaces it.
        print(kind + record.getMessage(), file=sys.stderr, flush=True)


def show_notices() -> None:
    logger = logging.getLogger("megatron_bridge")
    logger.handlers, logger.propagate = [_ToStandardError()], False
    logger.setLevel(logging.INFO)


@contextmanager
def reporting() -> Iterator[None]:
    show_notices()
    try:
        yield
    except InputError as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(_PATIENCE_SECONDS)
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(2) from None
    except RankError as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        raise typer.Exit(130) from None
