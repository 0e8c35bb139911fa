"""`doctor`: a health check of a machine or a cluster."""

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
            metavar="[RUN_DIR]", help="The shared folder to test, and to write doctor.json in."
        ),
    ] = Path(),
    device: Annotated[
        Literal["auto", "cpu", "cuda"],
        typer.Option(help="As the recipe key. With cuda, a rank without a GPU fails the check."),
    ] = "auto",
    timeout: Annotated[
        int, typer.Option(min=1, help="Seconds to wait for a rank to join, or to finish a check.")
    ] = 300,
    nproc: Nproc = None,
) -> None:
    """Health-check a cluster: its nodes, shared folder, matmul and all-reduce speed, and kernels.

    It also trains a tiny model to test parallel layouts, resuming and hooks' requests on these
    ranks. The exit status is 1 if a check fails.
    """
    from megatron_bridge.doctor.shared_folder import remove_scratch
    from megatron_bridge.doctor.timeouts import exit_if_stuck

    job_id = uuid.uuid4().hex
    status = 1
    try:
        with reporting():
            if nproc is not None and world_size(None) > 1:
                raise InputError("torchrun or srun has started the ranks. Remove --nproc.")
            if on_ranks(functools.partial(_run, run_dir, device, timeout, job_id), nproc):
                status = 0
    except typer.Exit as ending:
        status = ending.exit_code
    finally:
        if nproc is not None:  # ranks that were killed could not clean up
            remove_scratch(run_dir, job_id)
        exit_if_stuck(status)
    raise typer.Exit(status)


def _run(run_dir: Path, device: str, timeout: int, job_id: str, placement: Placement) -> bool:
    from megatron_bridge.doctor.main import run_doctor

    return run_doctor(run_dir, device, timeout, job_id, placement)
