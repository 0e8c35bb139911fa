"""Arguments that several commands take."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from megatron_bridge.errors import InputError
from megatron_bridge.launch.local import run_local
from megatron_bridge.placement import Placement

T = TypeVar("T")

Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe: optimizer.lr=1e-3."),
]
RecipeName = Annotated[str, typer.Argument(help="A YAML file, or a bundled recipe's name: tiny.")]
Nproc = Annotated[
    int | None,
    typer.Option(min=1, help="Start this many ranks on this machine. Not under torchrun."),
]
RunOrCheckpoint = Annotated[
    Path, typer.Argument(metavar="RUN_OR_CHECKPOINT", help="A run's folder, or one checkpoint's.")
]
Weights = Annotated[str, typer.Option(help="live, or a name such as ema.")]
MovedTokenizer = Annotated[
    str | None, typer.Option(help="Where the run's tokenizer is, if it has moved.")
]
IgnorePatches = Annotated[
    bool, typer.Option("--ignore-patches", help="Patched modules compute what plain ones do.")
]


def world_size(nproc: int | None, max_restarts: int = 0) -> int:
    given = Placement.from_environment().world_size
    if (nproc is not None or max_restarts) and given > 1:
        raise InputError(
            "torchrun or srun has started the ranks. Remove --nproc and --max-restarts."
        )
    return nproc or given


def on_ranks(work: Callable[[Placement], T], nproc: int | None, max_restarts: int = 0) -> T:
    """Run `work` as this process's rank, or on `nproc` new ones. Returns the first's result."""
    if (nproc or 1) == 1 and not max_restarts:
        return work(Placement.from_environment())
    return run_local(work, nproc or 1, max_restarts=max_restarts)[0]
