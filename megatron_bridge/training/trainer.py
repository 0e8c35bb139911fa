"""`Trainer`, the entry point for training from Python."""

import logging

from megatron_bridge.config.recipe import Recipe, home_key, home_of
from megatron_bridge.cuda_connections import set_cuda_connections
from megatron_bridge.errors import InputError
from megatron_bridge.hooks import BUILT_IN
from megatron_bridge.notices import show_notices
from megatron_bridge.placement import Placement
from megatron_bridge.planning.hook_catalog import HookCatalog
from megatron_bridge.planning.hook_setup import GivenHooks, collect_hooks
from megatron_bridge.planning.loss_setup import GivenLoss
from megatron_bridge.planning.optimizer_setup import GivenOptimizer
from megatron_bridge.planning.plan import Datasets, make_plan
from megatron_bridge.training.result import ALREADY_FINISHED, Result, result_without_checkpoint

_log = logging.getLogger(__name__)


class Trainer:
    """Runs a recipe on this process: alone, or as one of the ranks that torchrun started.

    `hooks` are added to the recipe's, but are not written to `recipe.yaml`. A mapping names them.
    In a list, each is named after its class, and an instance of a built-in or installed hook
    replaces the recipe's. `datasets` maps a split's name, or a NAME that the recipe writes as
    `python:NAME`, to a PyTorch or Hugging Face dataset. `loss` replaces the recipe's loss.
    `optimizer` is a `torch.optim.Optimizer` class, which replaces the recipe's `optimizer.name`.
    `placement` is for launchers that do not set torchrun's environment variables.
    """

    def __init__(
        self,
        recipe: Recipe,
        hooks: GivenHooks = (),
        *,
        datasets: Datasets | None = None,
        loss: GivenLoss = None,
        optimizer: GivenOptimizer = None,
        placement: Placement | None = None,
    ) -> None:
        if not isinstance(recipe, Recipe):
            raise InputError(f"Trainer takes a Recipe, as from Recipe.load(path), not {recipe!r}.")
        self.recipe = recipe
        self._hooks = collect_hooks(hooks)
        self._datasets, self._loss, self._optimizer = datasets, loss, optimizer
        self._placement = placement or Placement.from_environment()

    def fit(self) -> Result:
        """Train to the recipe's duration, or until a hook asks to stop. Call it on every rank.

        If the run's folder has a checkpoint, training resumes from there.
        """
        show_notices()
        set_cuda_connections(self.recipe.parallel, self.recipe.device, self._placement.rank == 0)
        plan = make_plan(
            self.recipe,
            self._hooks,
            self._placement.world_size,
            datasets=self._datasets,
            loss=self._loss,
            optimizer=self._optimizer,
        )
        if self._placement.rank == 0:
            unchanged = [
                name for name, hook in plan.hooks.items() if type(hook) is BUILT_IN.get(name)
            ]
            for clash in HookCatalog().clashes(unchanged):
                _log.warning("%s", clash)
        result = result_without_checkpoint(plan)
        if result is None:
            from megatron_bridge.training import lifecycle  # a bad recipe need not wait for torch

            result = lifecycle.fit(plan, self._placement)
        if result.reason == ALREADY_FINISHED and self._placement.rank == 0:
            _log.info(
                "%s has finished, at step %d. To train on, lengthen it or set another %s.",
                home_of(plan.recipe),
                result.step,
                home_key(plan.recipe),
            )
        return result
