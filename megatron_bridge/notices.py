"""Prints the trainer's log messages, such as a resume or a damaged checkpoint, to stderr."""

import logging
import sys


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        kind = "warning: " if record.levelno >= logging.WARNING else ""
        # sys.stderr is looked up on each call, since a live progress bar replaces it.
        print(kind + record.getMessage(), file=sys.stderr, flush=True)


def show_notices() -> None:
    """Add our handler, unless the program has configured logging itself."""
    logger = logging.getLogger("megatron_bridge")
    if not logger.hasHandlers():
        logger.addHandler(_ToStandardError())
        logger.propagate = False
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
