"""Evaluates a checkpoint outside any run. Nothing is written."""

from collections.abc import Mapping
from pathlib import Path

from megatron_bridge.checkpoint.listing import open_newest
from megatron_bridge.config.loading import Overrides
from megatron_bridge.config.sections.base import Split
from megatron_bridge.core.parameter_state import LIVE
from megatron_bridge.cuda_connections import set_cuda_connections
from megatron_bridge.errors import InputError, suggest
from megatron_bridge.notices import show_notices
from megatron_bridge.placement import Placement
from megatron_bridge.planning.eval_recipe import evaluation_recipe
from megatron_bridge.planning.hook_setup import GivenHooks
from megatron_bridge.planning.loss_setup import GivenLoss
from megatron_bridge.planning.plan import Datasets, make_plan
from megatron_bridge.planning.resume_checks import check_weights_fit


def evaluate_checkpoint(
    path: str | Path,
    overrides: Overrides = (),
    *,
    hooks: GivenHooks = (),
    datasets: Datasets | None = None,
    loss: GivenLoss = None,
    split: Split = "valid",
    samples: int | None = None,
    weights: str | None = None,
    trust_code: bool = False,
    placement: Placement | None = None,
) -> dict[str, float]:
    """The metrics of a checkpoint, or of a run's newest, named as in `metrics.jsonl`.

    `overrides` apply to the checkpoint's recipe, less its layout and its hooks other than the
    built-in `lora`: nothing that a checkpoint names is imported without `trust_code`. `weights` is
    `live` or a parameter state's name; by default it is the live weights and each state that began
    as a copy of them, such as an EMA.
    """
    show_notices()
    overrides = overrides if isinstance(overrides, str | Mapping) else list(overrides)
    placement = placement or Placement.from_environment()
    path, manifest = open_newest(Path(path).absolute())
    stand_ins = [
        name for name, each in manifest.parameter_states.items() if each.initial == "weights"
    ]
    if weights not in (None, *(known := [LIVE, *manifest.parameter_states])):
        raise InputError(
            f"{path} has no weights called {weights!r}. {suggest(str(weights), known)}"
        )
    recipe = evaluation_recipe(
        manifest, overrides, datasets or {}, split, placement.world_size, trust_code
    )
    set_cuda_connections(recipe.parallel, recipe.device, placement.rank == 0)
    plan = make_plan(
        recipe, hooks, placement.world_size, datasets=datasets, loss=loss, to_train=False
    )
    check_weights_fit(plan.recipe, plan.corpus, path, manifest)
    names = [LIVE, *stand_ins] if weights is None else [weights]
    # Bad input need not wait for torch.
    from megatron_bridge.training.evaluation.standalone_run import run_evaluation

    return run_evaluation(plan, placement, (path, manifest), split, samples, names)
