"""megatron-hooks train"""

import functools
from typing import TYPE_CHECKING, Annotated

import typer

from megatron_bridge.cli.arguments import Nproc, Overrides, on_ranks, world_size
from megatron_bridge.cli.reporting import reporting
from megatron_bridge.config.placement import Placement

if TYPE_CHECKING:
    from megatron_bridge.config.recipe import Recipe


def train(
    recipe: Annotated[str, typer.Argument(help="A YAML file, or a bundled recipe's name: tiny.")],
    overrides: Overrides = None,
    nproc: Nproc = None,
) -> None:
    """Train a model from a recipe. The same command again resumes it."""
    from megatron_bridge.training.plan import load_recipe, make_plan

    with reporting():
        checked = load_recipe(recipe, overrides or (), world_size(nproc))
        if nproc is not None and nproc > 1:  # the rest of the checks, before any rank starts
            checked = make_plan(checked, (), nproc).recipe
        on_ranks(functools.partial(_fit, checked), nproc)


def _fit(recipe: "Recipe", placement: Placement) -> None:
    from megatron_bridge.training.trainer import Trainer

    Trainer(recipe, placement=placement).fit()
