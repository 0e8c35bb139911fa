"""How a command reports: one message for bad input, and the exit status."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from megatron_bridge.config.errors import InputError
from megatron_bridge.launch.local import RankError
from megatron_bridge.training.notices import show_notices

# torchrun ends every rank as soon as one exits, so the others wait for the first to speak.
_PATIENCE_SECONDS = 10.0


@contextmanager
def reporting() -> Iterator[None]:
    show_notices()
    try:
        yield
    except InputError as error:
        is_from_a_hook = error.__cause__ is not None  # and so perhaps on this rank alone
        if os.environ.get("LOCAL_RANK", "0") != "0" and not is_from_a_hook:
            time.sleep(_PATIENCE_SECONDS)
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(2) from None
    except RankError as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        raise typer.Exit(130) from None
