"""Evaluates a checkpoint outside any run. Nothing is written."""

from collections.abc import Mapping
from pathlib import Path

from megatron_bridge.checkpoint.parts import open_checkpoint, run_folder_of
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
from megatron_bridge.planning.trust import note_unused_cache
from megatron_bridge.storage.urls import refuse_urls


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
    """Evaluate a checkpoint, or a run's newest one. Metrics are named as in `metrics.jsonl`.

    It uses the checkpoint's recipe with `overrides`, but without the parallel layout and without
    any hook except the built-in `lora`. No code or secret that a checkpoint names is used unless
    `trust_code` is set. `weights` is `live` or the name of a parameter state. By default the live
    weights are evaluated, and each state that began as a copy of them, such as an EMA.
    """
    refuse_urls(path)
    show_notices()
    overrides = overrides if isinstance(overrides, str | Mapping) else list(overrides)
    placement = placement or Placement.from_environment()
    run_dir = run_folder_of(Path(path).absolute())
    path, manifest = open_checkpoint(Path(path).absolute())
    weight_copies = [
        name for name, each in manifest.parameter_states.items() if each.initial == "weights"
    ]
    if weights not in (None, *(known := [LIVE, *manifest.parameter_states])):
        raise InputError(
            f"{path} has no weights called {weights!r}. {suggest(str(weights), known)}"
        )
    recipe = evaluation_recipe(
        run_dir, manifest, overrides, datasets or {}, split, placement.world_size, trust_code
    )
    if placement.rank == 0:
        note_unused_cache(manifest.recipe, recipe)
    set_cuda_connections(recipe.parallel, recipe.device, placement.rank == 0)
    plan = make_plan(
        recipe, hooks, placement.world_size, datasets=datasets, loss=loss, to_train=False
    )
    check_weights_fit(plan.recipe, plan.corpus, path, manifest)
    names = [LIVE, *weight_copies] if weights is None else [weights]
    # Bad input need not wait for torch.
    from megatron_bridge.training.evaluation.standalone_run import run_evaluation

    return run_evaluation(plan, placement, (path, manifest), split, samples, names)
