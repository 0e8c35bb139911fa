"""Checks a whole recipe before any rank starts, and without importing torch."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_bridge.config import layout
from megatron_bridge.config.errors import InputError, RecipeError
from megatron_bridge.config.loading import Overrides, read_values
from megatron_bridge.config.own_model import OwnModelConfig
from megatron_bridge.config.parallel import ParallelConfig
from megatron_bridge.config.recipe import Recipe, sound_sections
from megatron_bridge.config.timeline import Timeline, unit_problems
from megatron_bridge.config.train import TrainConfig
from megatron_bridge.config.units import Interval
from megatron_bridge.core.hook import Hook
from megatron_bridge.data.source_checks import source_problems
from megatron_bridge.losses import Loss
from megatron_bridge.training.continuity import check_continuity
from megatron_bridge.training.given_datasets import Datasets, with_datasets
from megatron_bridge.training.hook_setup import (
    GivenHooks,
    build_hooks,
    hooks_from_entries,
    self_contained,
)
from megatron_bridge.training.loss_setup import GivenLoss, build_loss
from megatron_bridge.training.run_folder import folder_problems, read_status

if TYPE_CHECKING:
    from megatron_bridge.data.corpus import Corpus


@dataclass(frozen=True)
class Plan:
    """A recipe that is known to work, with all that follows from it."""

    recipe: Recipe
    hooks: dict[str, Hook]
    loss: Loss
    corpus: "Corpus"
    timeline: Timeline

    @property
    def vocab_size(self) -> int:
        return self.corpus.vocab_size


def load_recipe(source: str | Path, overrides: Overrides, world_size: int) -> Recipe:
    """Like `Recipe.load`, but a faulty recipe's error also holds all else that is wrong with it."""
    values = read_values(source, overrides)
    try:
        return Recipe.from_dict(values)
    except RecipeError as error:
        sections = sound_sections(values)
        more = [*_section_problems(sections, world_size, {})]
        more += hooks_from_entries(sections["hooks"])[1]
        raise RecipeError(*dict.fromkeys([*error.problems, *more])) from None


def open_data(
    source: str | Path, overrides: Overrides, workers: int | None = None
) -> tuple[Recipe, "Corpus"]:
    """A recipe's data alone, whatever its layout and hooks."""
    recipe = Recipe.load(source, overrides)
    if problems := list(source_problems(recipe.data, ())):
        raise RecipeError(*problems)
    from megatron_bridge.data.corpus import open_corpus

    return recipe, open_corpus(recipe, workers=workers)


def make_plan(
    recipe: Recipe,
    given_hooks: GivenHooks,
    world_size: int,
    *,
    datasets: Datasets | None = None,
    loss: GivenLoss = None,
    to_train: bool = True,
) -> Plan:
    """Tokenises the data if that is still to do. Writes nothing in the run's folder."""
    recipe = with_datasets(recipe, datasets := datasets or {})
    problems = list(_section_problems(dict(recipe), world_size, datasets))
    if to_train:
        problems += folder_problems(recipe.run_dir)
    try:
        hooks = build_hooks(recipe, given_hooks)
    except RecipeError as error:
        problems += error.problems
    try:
        terms, loss_section = build_loss(recipe, loss)
    except RecipeError as error:
        problems += error.problems
    if problems:
        raise RecipeError(*problems)
    from megatron_bridge.data.corpus import open_corpus  # a bad recipe need not wait for NumPy

    corpus = open_corpus(recipe, datasets)
    timeline = Timeline(recipe.train, recipe.model.seq_length, corpus.size("train"))
    if timeline.epoch_size is None and (problems := list(_intervals_in_epochs(hooks))):
        raise RecipeError(*problems)
    timeline.rate_lengths(recipe.scheduler, timeline.end()[0])  # for its checks
    recipe = self_contained(recipe, hooks).model_copy(update={"loss": loss_section})
    plan = Plan(recipe, hooks, terms, corpus, timeline)
    if to_train:
        check_continuity(plan)
    return plan


def check_apart_from_data(recipe: Recipe, world_size: int) -> dict[str, Hook]:
    """Those checks of `make_plan` that hold on any machine. Returns the hooks, in order."""
    problems = list(_section_problems(dict(recipe) | {"data": None}, world_size, {}))
    try:
        hooks = build_hooks(recipe, ())
        build_loss(recipe, None)
    except RecipeError as error:
        problems += error.problems
    if problems:
        raise RecipeError(*problems)
    return hooks


def _intervals_in_epochs(hooks: Mapping[str, Hook]) -> Iterator[str]:
    for name, hook in hooks.items():
        for key, value in vars(hook).items():
            if isinstance(value, Interval) and value.unit == "epochs":
                yield f"hooks.{name}.{key}: a stream's length is unknown. Count steps or samples."


def _has_trained_with(run_dir: Path | None, train: TrainConfig, parallel: ParallelConfig) -> bool:
    """A run that comes back on another number of ranks keeps its batch, divisible or not."""

    def cut(train: TrainConfig, parallel: ParallelConfig) -> tuple[object, ...]:
        sizes = parallel.tp, parallel.cp, parallel.pp, parallel.vpp
        return train.batch_sizes, train.micro_batch_size, *sizes

    with suppress(InputError):
        if run_dir is not None and read_status(run_dir):
            before = Recipe.load(run_dir / "recipe.yaml")
            return cut(before.train, before.parallel) == cut(train, parallel)
    return False


def _section_problems(
    sections: Mapping[str, Any], world_size: int, datasets: Datasets
) -> Iterator[str]:
    """What is wrong between sections, or between them and the world. Faulty ones are absent."""
    model, data, train, scheduler, parallel = map(
        sections.get, ("model", "data", "train", "scheduler", "parallel")
    )
    if data:
        yield from source_problems(data, datasets)
    mixed = list(unit_problems(train, scheduler)) if train and scheduler else []
    yield from mixed
    if train and scheduler and model and not train.train_epochs and not mixed:
        try:  # in epochs, the duration is known only once the data is read
            timeline = Timeline(train, model.seq_length, epoch_size=1)
            timeline.rate_lengths(scheduler, timeline.end()[0])
        except RecipeError as error:
            yield from error.problems
    if parallel:
        yield from layout.rank_problems(parallel, world_size)
    own = list(model.problems(parallel)) if isinstance(model, OwnModelConfig) else []
    yield from own
    if parallel and model and not own:
        yield from layout.model_problems(model, parallel)
        yield from layout.feature_problems(model, parallel)
    checks = sections.get("numeric_checks")
    if parallel and checks and checks.replica_hash_every and parallel.gathers_weights_late:
        yield (
            "numeric_checks.replica_hash_every: with parallel.shard=parameters or "
            "overlap_param_gather, ranks hold no replicas between steps. Remove it."
        )
    if parallel and train and not _has_trained_with(sections.get("run_dir"), train, parallel):
        yield from layout.batch_problems(train, parallel, world_size)
