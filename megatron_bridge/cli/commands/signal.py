"""`signal`: asks a running job to save, evaluate or stop."""

from typing import Annotated, Literal

import typer

from megatron_bridge.errors import InputError
from megatron_bridge.notices import as_plain_text


def signal(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's folder, or its remote_dir.")],
    action: Annotated[
        Literal["save", "evaluate", "stop"],
        typer.Argument(metavar="ACTION", help="save, evaluate, or stop, which saves first."),
    ],
    tag: Annotated[
        str | None, typer.Option(help="Tag the checkpoint, so that it is never pruned.")
    ] = None,
    timeout: Annotated[
        int, typer.Option(min=1, help="Withdraw the signal if no job takes it in so many seconds.")
    ] = 90,
) -> None:
    """Ask a running job to save, evaluate or stop when its current step ends."""
    from megatron_bridge.checkpoint.run_folder import read_status
    from megatron_bridge.storage.locations import as_given
    from megatron_bridge.storage.mailbox import Mailbox, Signal

    if tag is not None and (action == "evaluate" or not tag):
        raise InputError("--tag names the checkpoint of save or stop. Give a name, or remove it.")
    location = as_given(run)
    if not (status := read_status(location)):
        raise InputError(f"{location} holds no run. Give a recipe's run_dir or remote_dir.")
    if status["state"] != "running":
        state = as_plain_text(status["state"])
        raise InputError(
            f"{location} is not running: its state is {state}, at step {status['step']}. "
            "Send the signal once a job is training."
        )
    try:
        Mailbox(location).send(Signal(action, tag), timeout)
    except OSError as error:
        raise InputError(
            f"cannot write in {location}: {error.strerror}. Send the signal as the job's user."
        ) from None
    print(f"the job will {action} when its current step ends")
