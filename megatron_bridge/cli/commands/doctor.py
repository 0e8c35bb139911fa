"""megatron-hooks doctor"""

import functools
import uuid
from pathlib import Path
from typing import Annotated, Literal

import typer

from megatron_bridge.cli.arguments import Nproc, on_ranks, world_size
from megatron_bridge.cli.output import reporting
from megatron_bridge.errors import InputError
from megatron_bridge.placement import Placement


def doctor(
    run_dir: Annotated[
        Path,
        typer.Argument(
            metavar="[RUN_DIR]", help="The folder that the ranks should share. It gets doctor.json."
        ),
    ] = Path(),
    device: Annotated[
        Literal["auto", "cpu", "cuda"],
        typer.Option(help="As in a recipe. With cuda, a rank without a GPU is a fault."),
    ] = "auto",
    timeout: Annotated[
        int, typer.Option(min=1, help="Seconds to wait for a rank to arrive, or to finish a check.")
    ] = 300,
    nproc: Nproc = None,
) -> None:
    """Check a job's nodes, folder, kernels and speed, and try the three promises on its ranks.

    The exit status is 1 on a fault.
    """
    from megatron_bridge.doctor.shared_folder import remove_scratch
    from megatron_bridge.doctor.timeouts import exit_if_stuck

    name, status = uuid.uuid4().hex, 1
    try:
        with reporting():
            if nproc is not None and world_size(None) > 1:
                raise InputError("torchrun or srun has started the ranks. Remove --nproc.")
            if on_ranks(functools.partial(_visit, run_dir, device, timeout, name), nproc):
                status = 0
    except typer.Exit as ending:
        status = ending.exit_code
    finally:
        if nproc is not None:  # ranks that were killed have not done it
            remove_scratch(run_dir, name)
        exit_if_stuck(status)
    raise typer.Exit(status)


def _visit(run_dir: Path, device: str, timeout: int, name: str, placement: Placement) -> bool:
    from megatron_bridge.doctor.main import visit

    return visit(run_dir, device, timeout, name, placement)
