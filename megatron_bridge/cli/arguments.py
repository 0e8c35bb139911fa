"""Arguments that several commands take."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from megatron_bridge.config.errors import InputError
from megatron_bridge.config.placement import Placement
from megatron_bridge.launch.local import run_local

T = TypeVar("T")

Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe: optimizer.lr=1e-3."),
]
Nproc = Annotated[
    int | None,
    typer.Option(min=1, help="Start this many ranks on this machine. Not under torchrun."),
]
RunOrCheckpoint = Annotated[
    Path, typer.Argument(metavar="RUN_OR_CHECKPOINT", help="A run's folder, or one checkpoint's.")
]


def world_size(nproc: int | None) -> int:
    given = Placement.from_environment().world_size
    if nproc is not None and given > 1:
        raise InputError("--nproc starts ranks, but torchrun has done that. Remove --nproc.")
    return nproc or given


def on_ranks(work: Callable[[Placement], T], nproc: int | None) -> T:
    """Run `work` as this process's rank, or on `nproc` new ones. Returns the first's result."""
    if nproc is None or nproc == 1:
        return work(Placement.from_environment())
    return run_local(work, nproc)[0]
