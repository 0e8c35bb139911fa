"""The way in from Python."""

from collections.abc import Mapping

from megatron_bridge.config.errors import InputError
from megatron_bridge.config.placement import Placement
from megatron_bridge.config.recipe import Recipe
from megatron_bridge.training.hook_setup import GivenHooks
from megatron_bridge.training.plan import make_plan
from megatron_bridge.training.result import Result


class Trainer:
    """Runs a recipe on this process: alone, or as one of the ranks that torchrun started.

    `hooks` join the recipe's own. In a list each is named after its class, and an instance of a
    built-in hook takes that built-in's place; a mapping gives the names. `placement` is for
    launchers that do not set torchrun's variables.
    """

    def __init__(
        self, recipe: Recipe, hooks: GivenHooks = (), *, placement: Placement | None = None
    ) -> None:
        if not isinstance(recipe, Recipe):
            raise InputError(f"Trainer takes a Recipe, as from Recipe.load(path), not {recipe!r}.")
        self.recipe = recipe
        self._hooks = dict(hooks) if isinstance(hooks, Mapping) else list(hooks)
        self._placement = placement or Placement.from_environment()

    def fit(self) -> Result:
        """Train to the recipe's duration, or until a hook asks to stop. Call it on every rank."""
        plan = make_plan(self.recipe, self._hooks, self._placement.world_size)
        from megatron_bridge.training import lifecycle  # a bad recipe need not wait for torch

        return lifecycle.fit(plan, self._placement)
