"""megatron-hooks train"""

import functools
from typing import TYPE_CHECKING, Annotated

import typer

from megatron_bridge.cli.reporting import reporting, show_notices
from megatron_bridge.config.errors import InputError
from megatron_bridge.config.placement import Placement
from megatron_bridge.launch.local import run_local

if TYPE_CHECKING:
    from megatron_bridge.config.recipe import Recipe

Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe: optimizer.lr=1e-3."),
]
Nproc = Annotated[
    int | None,
    typer.Option(min=1, help="Start this many ranks on this machine. Not under torchrun."),
]


def train(
    recipe: Annotated[str, typer.Argument(help="A YAML file, or a bundled recipe's name: tiny.")],
    overrides: Overrides = None,
    nproc: Nproc = None,
) -> None:
    """Train a model from a recipe."""
    from megatron_bridge.training.plan import load_recipe, make_plan

    with reporting():
        placement = Placement.from_environment()
        if nproc is not None and placement.world_size > 1:
            raise InputError("--nproc starts ranks, but torchrun has done that. Remove --nproc.")
        checked = load_recipe(recipe, overrides or (), nproc or placement.world_size)
        if nproc is None or nproc == 1:
            _fit(checked, placement)
        else:
            run_local(functools.partial(_fit, make_plan(checked, (), nproc).recipe), nproc)


def _fit(recipe: "Recipe", placement: Placement) -> None:
    from megatron_bridge.training.trainer import Trainer

    show_notices()
    Trainer(recipe, placement=placement).fit()
