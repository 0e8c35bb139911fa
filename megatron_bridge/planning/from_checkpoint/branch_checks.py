"""Checks that a recipe can branch from its trunk, and lists what the branch does differently."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from megatron_bridge.checkpoint import listing
from megatron_bridge.config.recipe import Recipe, home_key, home_of
from megatron_bridge.config.sections.base import keys_given
from megatron_bridge.config.sections.train import DURATIONS
from megatron_bridge.core.optimizer_plan import OptimizerPlan
from megatron_bridge.core.timeline import Timeline
from megatron_bridge.errors import InputError, RecipeError
from megatron_bridge.planning.from_checkpoint.data_changes import branch_notes, refused_at_branch
from megatron_bridge.planning.from_checkpoint.resume_checks import (
    optimizer_changes,
    other_model,
    seed_change,
    validation_changes,
)
from megatron_bridge.planning.from_checkpoint.trunk import Trunk, find_trunk

if TYPE_CHECKING:
    from megatron_bridge.data.sources.corpus import Corpus


def branch_folder_problems(recipe: Recipe) -> Iterator[str]:
    """These need no data, so a mistyped path is reported before anything is tokenised."""
    if recipe.branch_from is None:
        return
    source, home = recipe.branch_from.resolve(), home_of(recipe)
    folders = {"run_dir": recipe.run_dir, home_key(recipe): home}
    for key, folder in folders.items():
        checkpoints = (folder / "checkpoints").resolve()
        if source == folder.resolve() or checkpoints in (source, source.parent):
            yield f"branch_from: {folder} is this run's own folder. Give the branch another {key}."
            return
    own = next(listing.manifests_newest_first(home), None)
    if own is not None and own.parent is None:
        yield (
            f"branch_from: {home} holds a run that is not a branch. Give the branch another "
            f"{[*folders][-1]}, or set branch_from=null to resume that run."
        )
    try:
        find_trunk(recipe)
    except InputError as error:
        yield str(error)


def check_branch(recipe: Recipe, corpus: "Corpus", timeline: Timeline, trunk: Trunk) -> None:
    manifest = trunk.manifest
    problems = []
    if refused := [*seed_change(recipe, manifest), *other_model(recipe, corpus, manifest)]:
        problems.append(
            f"branch_from: a branch keeps the seed, the tokenizer and the shape of the model in "
            f"{trunk.path}, and this recipe changes {'; '.join(refused)}. Use the trunk's values."
        )
    else:
        problems += refused_at_branch(recipe, corpus, manifest)
    if recipe.to_dict()["init_from"] not in (None, manifest.recipe.get("init_from")):
        problems.append(
            "init_from and branch_from each give the first weights. Set one of them to null. Only "
            "the trunk's own init_from may stay in a branch's recipe."
        )
    problems += _duration_problems(timeline, trunk)
    if problems:
        raise RecipeError(*problems)


def _duration_problems(timeline: Timeline, trunk: Trunk) -> Iterator[str]:
    done, (key,) = trunk.manifest.progress, keys_given(timeline.train, *DURATIONS)
    counts = f"{done.step:,} steps, {done.samples:,} samples and {done.tokens:,} tokens"
    if key == "train_epochs" and timeline.epoch_size != done.epoch_size:
        yield (
            "train.train_epochs: an epoch of this branch has another size than its trunk's. Set "
            f"it to null, and use train_iters, train_samples or train_tokens. They include the "
            f"trunk's {counts}."
        )
    elif timeline.end()[0] <= done.step:
        yield (
            f"train.{key}: the branch has nothing left to train, since the duration includes the "
            f"{counts} of {trunk.path}. Raise it, or branch from an earlier checkpoint."
        )


def done_at_branch(
    recipe: Recipe, corpus: "Corpus", optimizers: OptimizerPlan, trunk: Trunk
) -> list[str]:
    """What becomes of the trunk's optimizer state and data, as lines for the log."""
    classes = optimizer_changes(recipe, optimizers, trunk.path, trunk.manifest)
    return [
        *(f"{change}, which starts with fresh state" for change in classes),
        *branch_notes(recipe, corpus, trunk.manifest),
        *validation_changes(corpus, trunk.manifest),
    ]
