"""`train`: starts or resumes a run."""

import functools
from typing import TYPE_CHECKING, Annotated

import typer

from megatron_bridge.cli.arguments import (
    Nproc,
    Overrides,
    RecipeName,
    TrustHubCode,
    on_ranks,
    trusting,
    world_size,
)
from megatron_bridge.launch.local import RankError
from megatron_bridge.placement import Placement

if TYPE_CHECKING:
    from megatron_bridge.config.recipe import Recipe


def train(
    recipe: RecipeName,
    overrides: Overrides = None,
    nproc: Nproc = None,
    max_restarts: Annotated[
        int,
        typer.Option(
            min=0, help="Restart from the last checkpoint after up to this many failures."
        ),
    ] = 0,
    trust_code: TrustHubCode = False,
) -> None:
    """Train a model from a recipe. Run the same command again to resume."""
    from megatron_bridge.checkpoint.remote.run_folder import note_lost_remote_rank
    from megatron_bridge.checkpoint.run_folder import note_lost_rank
    from megatron_bridge.config.secrets import masked
    from megatron_bridge.planning.plan import load_recipe, make_plan

    checked = load_recipe(recipe, trusting(overrides, trust_code), world_size(nproc, max_restarts))
    if (nproc or 1) > 1 or max_restarts:  # validate the data too before any rank starts
        checked = make_plan(checked, (), nproc or 1).recipe
    try:
        on_ranks(functools.partial(_fit, checked), nproc, max_restarts)
    except RankError as error:
        note_lost_rank(checked.run_dir, masked(str(error)))
        if checked.remote_dir:
            note_lost_remote_rank(checked, masked(str(error)))
        raise


def _fit(recipe: "Recipe", placement: Placement) -> None:
    from megatron_bridge.training.trainer import Trainer

    Trainer(recipe, placement=placement).fit()
