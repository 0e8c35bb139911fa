"""`verify`: tests a recipe's hooks across parallel layouts and a resume."""

import signal
import sys
from typing import Annotated

import typer

from megatron_bridge.cli.arguments import Overrides, RecipeName, world_size
from megatron_bridge.errors import InputError


def verify(
    recipe: RecipeName,
    overrides: Overrides = None,
    steps: Annotated[int, typer.Option(help="Training steps in each trial.")] = 10,
    keep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY",
            help="A key not to shrink: model.hidden_size, data, hooks.NAME.every. Repeatable.",
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(
            metavar="GLOB", help="A metric or HOOK._attribute not to compare. Repeatable."
        ),
    ] = None,
) -> None:
    """Test on a tiny model that hooks give the same run in every layout and across a resume."""
    from megatron_bridge import testing
    from megatron_bridge.config.loading import read_values
    from megatron_bridge.config.options import Unresolved
    from megatron_bridge.config.recipe import Recipe
    from megatron_bridge.config.secrets import masked

    # Unwind the stack on SIGTERM, between trials too, so that the temporary folder is removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if world_size(None) > 1:
        raise InputError("verify starts its own ranks. Run it without torchrun or srun.")
    given = list(overrides or ())
    data = read_values(recipe, given).get("data")
    if isinstance(data, dict) and isinstance(data.get("train"), Unresolved):
        print("data.train is not set, so builtin:python takes its place.")
        given.append("data.train=builtin:python")
    verdict = testing.verify(
        Recipe.load(recipe, given),
        steps=steps,
        keep=keep or (),
        ignore=ignore or (),
        progress=lambda line: print(line, flush=True),
    )
    print(masked(f"\n{verdict}"))
    raise typer.Exit(0 if verdict else 1)
