"""What the trainer says apart from its hooks: a resume, a damaged checkpoint, a wait for data."""

import logging
import sys


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        kind = "warning: " if record.levelno >= logging.WARNING else ""
        # Looked up now, since a live progress bar replaces it.
        print(kind + record.getMessage(), file=sys.stderr, flush=True)


def show_notices() -> None:
    """Unless the program has set up logging for itself."""
    logger = logging.getLogger("megatron_bridge")
    if not logger.hasHandlers():
        logger.addHandler(_ToStandardError())
        logger.propagate = False
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
