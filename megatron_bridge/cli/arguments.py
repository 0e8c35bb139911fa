"""The arguments that several commands share, and the handling of `--nproc`."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from megatron_bridge import limits
from megatron_bridge.cli.output import reporting
from megatron_bridge.errors import InputError
from megatron_bridge.launch.local import run_local
from megatron_bridge.placement import Placement
from megatron_bridge.storage.urls import refuse_urls

T = TypeVar("T")

_LIMITS = {
    "nproc": limits.PROCESSES,
    "workers": limits.PROCESSES,
    "world_size": limits.RANKS,
    "step": limits.STEPS,
    "steps": limits.STEPS,
    "timeout": limits.SECONDS,
}

Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Recipe overrides, such as optimizer.lr=1e-3."),
]
RecipeName = Annotated[str, typer.Argument(help="A YAML file, or a bundled recipe such as tiny.")]
Nproc = Annotated[
    int | None,
    typer.Option(min=1, help="Start this many ranks on this machine. Omit it under torchrun."),
]
RunOrCheckpoint = Annotated[
    str, typer.Argument(metavar="RUN_OR_CHECKPOINT", help="A run or checkpoint: a folder or a URL.")
]
TrustCode = Annotated[
    bool,
    typer.Option(
        "--trust-code", help="Import the code, and resolve the secrets, that the run names."
    ),
]
TrustHubCode = Annotated[
    bool, typer.Option("--trust-code", help="Run the code that comes with the pretrained model.")
]
Weights = Annotated[str, typer.Option(help="The weights to use: live, or a copy such as ema.")]
MovedTokenizer = Annotated[
    str | None, typer.Option(help="The path of the run's tokenizer, if it has moved.")
]
IgnorePatches = Annotated[
    bool, typer.Option("--ignore-patches", help="Treat modules that a hook patched as unpatched.")
]


def with_checked_arguments(command: Callable[..., None]) -> Callable[..., None]:
    """Refuse a URL for any argument of type `Path`, and a count that is past its limit."""

    @functools.wraps(command)
    def checked(**arguments: Any) -> None:
        with reporting():
            for name, given in arguments.items():
                values = given if isinstance(given, list) else [given]
                refuse_urls(*(value for value in values if isinstance(value, Path)))
                if name == "tokenizer":  # a path or a Hub id
                    refuse_urls(given)
                if type(given) is int and name != "seed":
                    _LIMITS.get(name, limits.COUNT).check(given, f"--{name.replace('_', '-')}")
        command(**arguments)

    return checked


def trusting(overrides: list[str] | None, trust_code: bool) -> list[str]:
    return [*(overrides or ()), "model.trust_code=true"] if trust_code else overrides or []


def world_size(nproc: int | None, max_restarts: int = 0) -> int:
    launched = Placement.from_environment().world_size
    if (nproc is not None or max_restarts) and launched > 1:
        raise InputError(
            "torchrun or srun has started the ranks. Remove --nproc and --max-restarts."
        )
    return nproc or launched


def on_ranks(work: Callable[[Placement], T], nproc: int | None, max_restarts: int = 0) -> T:
    """Run `work` in this process, or on `nproc` new ranks, and then return rank 0's result."""
    if (nproc or 1) == 1 and not max_restarts:
        return work(Placement.from_environment())
    return run_local(work, nproc or 1, max_restarts=max_restarts)[0]
