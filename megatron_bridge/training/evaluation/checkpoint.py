"""Evaluates a checkpoint outside any run. Nothing is written."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from megatron_bridge.checkpoint.parts import open_checkpoint, run_folder_of
from megatron_bridge.config.loading import Overrides, repeatable
from megatron_bridge.config.sections.base import Split
from megatron_bridge.config.units import parse_count
from megatron_bridge.core.events import EvalEnd, EvalStart, GenerationReady, ScoresReady
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.parameter_state import LIVE, REFERENCE
from megatron_bridge.cuda_connections import set_cuda_connections
from megatron_bridge.errors import InputError, RecipeError, suggest
from megatron_bridge.hooks import MultipleChoice, Samples
from megatron_bridge.notices import show_notices
from megatron_bridge.placement import Placement
from megatron_bridge.planning.eval_recipe import NO_DATA, evaluation_recipe
from megatron_bridge.planning.from_checkpoint.resume_checks import check_weights_fit
from megatron_bridge.planning.hook_setup import GivenHooks
from megatron_bridge.planning.loss_setup import GivenLoss
from megatron_bridge.planning.plan import Datasets, make_plan
from megatron_bridge.planning.trust import is_multiple_choice, note_unused_cache
from megatron_bridge.storage.locations import Location, as_given

_log = logging.getLogger(__name__)


def evaluate_checkpoint(
    path: str | Location,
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
    any hook except the built-in `lora` and `multiple_choice`. No code or secret that a checkpoint
    names is used unless `trust_code` is set. `weights` is `live` or the name of a parameter state.
    By default the live weights are evaluated, and each state that began as a copy of them, such as
    an EMA, but not DPO's reference. Validation data is optional if a hook requests scores or
    generations in `EvalStart`.
    """
    show_notices()
    overrides = repeatable(overrides)
    placement = placement or Placement.from_environment()
    home = run_folder_of(as_given(path))
    path, manifest = open_checkpoint(as_given(path))
    if samples is not None and (samples := parse_count(samples)) < 1:
        raise InputError(f"an evaluation needs at least one sample, not {samples}.")
    weight_copies = [
        name
        for name, each in manifest.parameter_states.items()
        if each.initial == "weights" and (name, each.owner) != (REFERENCE, None)  # not the loss's
    ]
    if weights not in (None, *(known := [LIVE, *manifest.parameter_states])):
        raise InputError(
            f"{path} has no weights called {weights!r}. {suggest(str(weights), known)}"
        )
    recipe = evaluation_recipe(
        home, manifest, overrides, datasets or {}, split, placement.world_size, trust_code
    )
    if placement.rank == 0:
        note_unused_cache(manifest.recipe, recipe)
    set_cuda_connections(recipe.parallel, recipe.device, placement.rank == 0)
    has_data = recipe.data.has(split)
    no_data = InputError(f"the run had no {split} data. Give some, as in data.{split}=FILE.")
    can_answer = recipe.model.reads_tokens and not recipe.model.is_encoder
    if not has_data and not (split == "valid" and can_answer):
        raise no_data
    datasets, loss = (datasets, loss) if has_data else (NO_DATA, None)
    try:
        plan = make_plan(
            recipe, hooks, placement.world_size, datasets=datasets, loss=loss, to_train=False
        )
    except RecipeError as error:
        has_tasks = any(is_multiple_choice(*each) for each in recipe.hooks.items())
        if has_tasks and split == "valid" and error.problems[0].startswith("data."):
            advice = "To score only the questions, add data.valid=null data.split=null."
            raise RecipeError(f"{error.problems[0]} {advice}", *error.problems[1:]) from None
        raise
    if not (has_data or any(map(_questions_the_model, plan.hooks.values()))):
        raise no_data
    check_weights_fit(plan.recipe, plan.corpus, path, manifest)
    for note in plan.corpus.notes if placement.rank == 0 else ():
        _log.warning("%s", note)
    names = [LIVE, *weight_copies] if weights is None else [weights]
    plan = replace(plan, generation_config=manifest.generation_config)
    # Bad input need not wait for torch.
    from megatron_bridge.training.evaluation.standalone_run import run_evaluation

    with (
        _as_defaults(plan.hooks.values(), MultipleChoice, samples=samples, weights=tuple(names)),
        _as_defaults(plan.hooks.values(), Samples, weights=weights),
    ):
        return run_evaluation(plan, placement, (path, manifest), split, samples, names)


def _questions_the_model(hook: Hook) -> bool:
    can_ask = hasattr(hook, EvalStart.handler) or hasattr(hook, EvalEnd.handler)
    return can_ask and (
        hasattr(hook, ScoresReady.handler) or hasattr(hook, GenerationReady.handler)
    )


@contextmanager
def _as_defaults(hooks: Iterable[Hook], kind: type[Hook], **options: object) -> Iterator[None]:
    """Meanwhile, hooks of this kind follow the evaluation in the options that they leave unset."""
    with ExitStack() as restore:
        for hook in hooks:
            if isinstance(hook, kind):
                unset = [k for k in options if options[k] and k not in hook.model_fields_set]
                restore.callback(vars(hook).update, {key: getattr(hook, key) for key in unset})
                vars(hook).update({key: options[key] for key in unset})
        yield
