"""Checks a whole recipe before any rank starts, and without importing torch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_bridge import limits
from megatron_bridge.checkpoint.run_folder import folder_problems
from megatron_bridge.config.loading import Overrides, read_values, repeatable
from megatron_bridge.config.recipe import Recipe, note_overrides, valid_sections
from megatron_bridge.config.sections.loss import LossConfig
from megatron_bridge.config.sections.sources import GIVEN
from megatron_bridge.config.units import Interval
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.optimizer_plan import OptimizerPlan
from megatron_bridge.core.timeline import Timeline
from megatron_bridge.data.sources.checks import source_problems
from megatron_bridge.errors import InputError, RecipeError
from megatron_bridge.losses import Loss
from megatron_bridge.planning.from_checkpoint.branch_checks import (
    branch_folder_problems,
    check_branch,
)
from megatron_bridge.planning.from_checkpoint.record_rules import released_splits
from megatron_bridge.planning.from_checkpoint.resume_checks import check_resume_or_start
from megatron_bridge.planning.from_checkpoint.trunk import Ancestry, find_ancestry, timeline_of
from megatron_bridge.planning.hook_catalog import HookCatalog
from megatron_bridge.planning.hook_setup import (
    GivenHooks,
    build_hooks,
    collect_hooks,
    hooks_from_entries,
    with_absolute_paths,
)
from megatron_bridge.planning.loss_setup import GivenLoss, build_loss, with_pairs
from megatron_bridge.planning.model_setup import model_code_problems
from megatron_bridge.planning.optimizer_setup import (
    GivenOptimizer,
    plan_optimizers,
    try_optimizers,
    with_optimizer,
)
from megatron_bridge.planning.question_checks import question_problems
from megatron_bridge.planning.recipe_checks import check_duration, section_problems
from megatron_bridge.planning.size_checks import check_entries, hook_size_problems

if TYPE_CHECKING:
    from megatron_bridge.data.sources.corpus import Corpus

Datasets = Mapping[str, Any]


@dataclass(frozen=True)
class Plan:
    """A checked recipe, with the hooks, loss, optimizers, data and timeline built from it."""

    recipe: Recipe
    hooks: dict[str, Hook]
    loss: Loss
    optimizers: OptimizerPlan
    corpus: "Corpus"
    timeline: Timeline
    given_hooks: tuple[str, ...]
    """The names of the hooks that were passed in Python, and so are not in the recipe."""
    ancestry: Ancestry
    generation_config: str | None = None
    """The model's generation settings and stop tokens, as JSON. Set once the ranks have met."""

    @property
    def vocab_size(self) -> int:
        return self.corpus.vocab_size

    def recipe_file(self) -> str:
        """The text of the run's `recipe.yaml`."""
        if not self.given_hooks:
            return self.recipe.to_yaml()
        given = ", ".join(f"{n} ({type(self.hooks[n]).__name__})" for n in self.given_hooks)
        note = " ".join(f"# These hooks were given in Python, and are not here: {given}".split())
        return f"{note}\n{self.recipe.to_yaml()}"


def load_recipe(source: str | Path, overrides: Overrides, world_size: int) -> Recipe:
    """Like `Recipe.load`, but its error also lists the problems of the sections that did load."""
    overrides = repeatable(overrides)
    values = read_values(source, overrides)
    try:
        recipe = Recipe.from_dict(values)
        note_overrides(recipe, overrides)
        return recipe
    except RecipeError as error:
        sections = valid_sections(values)
        check_entries(sections)
        more = list(source_problems(sections["data"], ())) if "data" in sections else []
        more += section_problems(sections, world_size)
        more += hooks_from_entries(sections["hooks"], HookCatalog())[1]
        raise RecipeError(*dict.fromkeys([*error.problems, *more])) from None


def open_data(
    source: str | Path, overrides: Overrides, workers: int | None = None
) -> tuple[Recipe, "Corpus"]:
    """Open a recipe's data, without checking its layout or its hooks."""
    recipe = with_pairs(Recipe.load(source, overrides))
    from megatron_bridge.data.sources.corpus import open_corpus

    return recipe, open_corpus(recipe, workers=workers, released=released_splits(recipe))


def make_plan(
    recipe: Recipe,
    given_hooks: GivenHooks,
    world_size: int,
    *,
    datasets: Datasets | None = None,
    loss: GivenLoss = None,
    optimizer: GivenOptimizer = None,
    to_train: bool = True,
) -> Plan:
    """Tokenises the data if it is not cached. Writes nothing in the run's folder."""
    datasets = datasets or {}
    recipe = with_pairs(with_datasets(with_optimizer(recipe, optimizer), datasets), loss)
    problems = list(section_problems(dict(recipe), world_size))
    if to_train:
        problems += folder_problems(recipe)
        problems += branch_folder_problems(recipe)
    given = collect_hooks(given_hooks)
    try:
        hooks, terms, loss_section, optimizers = _build(recipe, given, loss, optimizer, problems)
    except RecipeError as error:  # the corpus will not be opened, so report missing files here
        raise RecipeError(*source_problems(recipe.data, datasets), *error.problems) from None
    # Imported late, so that a faulty recipe is refused before NumPy loads.
    from megatron_bridge.data.sources.corpus import open_corpus

    corpus = open_corpus(recipe, datasets, released=released_splits(recipe, to_train))
    if problems := list(question_problems(recipe, hooks, corpus.tokenizer)):
        raise RecipeError(*problems)
    # After the data, since a running trunk may prune its checkpoint while that is tokenised.
    ancestry = find_ancestry(recipe) if to_train else Ancestry()
    timeline = timeline_of(recipe, corpus.size("train"), ancestry)
    if timeline.epoch_size is None and (problems := list(_intervals_in_epochs(hooks))):
        raise RecipeError(*problems)
    if ancestry.trunk:
        check_branch(recipe, corpus, timeline, ancestry.trunk)
    check_duration(timeline, recipe.scheduler)
    callers = set(map(id, given.values() if isinstance(given, dict) else given))
    own = {name: hook for name, hook in hooks.items() if id(hook) not in callers}
    recipe = with_absolute_paths(recipe, own).model_copy(update={"loss": loss_section})
    limits.check_structure(recipe.to_dict())  # with absolute paths, as a resume will read it
    if to_train:
        check_resume_or_start(recipe, corpus, optimizers)
    given_names = tuple(name for name in hooks if name not in own)
    return Plan(recipe, hooks, terms, optimizers, corpus, timeline, given_names, ancestry)


def check_apart_from_data(recipe: Recipe, world_size: int) -> dict[str, Hook]:
    """The checks of `make_plan` that need no data. Returns the hooks, in order."""
    problems = list(section_problems(dict(recipe), world_size))
    return _build(recipe, (), None, None, problems)[0]


def _build(
    recipe: Recipe,
    given_hooks: GivenHooks,
    given_loss: GivenLoss,
    given_optimizer: GivenOptimizer,
    found: list[str],
) -> tuple[dict[str, Hook], Loss, LossConfig, OptimizerPlan]:
    """Build the hooks, the loss and the optimizers. Their problems are raised with `found`."""
    check_entries(dict(recipe))
    problems = list(found) or list(model_code_problems(recipe.model))
    try:
        hooks = build_hooks(recipe, given_hooks)
        problems += hook_size_problems(hooks)
    except RecipeError as error:
        problems += error.problems
    try:
        loss, loss_section = build_loss(recipe, given_loss)
    except RecipeError as error:
        problems += error.problems
    try:
        optimizers = plan_optimizers(recipe, given_optimizer)
    except RecipeError as error:
        problems += error.problems
    if problems:
        raise RecipeError(*problems)
    try_optimizers(optimizers, recipe, hooks, world_size=1)
    return hooks, loss, loss_section, optimizers


def _intervals_in_epochs(hooks: Mapping[str, Hook]) -> Iterator[str]:
    for name, hook in hooks.items():
        for key, value in vars(hook).items():
            if isinstance(value, Interval) and value.unit == "epochs":
                yield f"hooks.{name}.{key}: a stream's length is unknown. Count steps or samples."


def with_datasets(recipe: Recipe, datasets: Datasets) -> Recipe:
    """Put datasets from Python in the recipe: as its source `python:NAME`, or as a split."""
    if not isinstance(datasets, Mapping):
        raise InputError('give datasets by name, as in datasets={"train": my_dataset}.')
    named = {source.path for sources in recipe.data.sources.values() for source in sources}
    splits = {name: GIVEN + name for name in datasets if GIVEN + name not in named}
    for name in splits.keys() - {"train", "valid", "test"}:
        raise InputError(
            f"the recipe has no source {GIVEN}{name}. Add it, or call that dataset train, valid "
            "or test."
        )
    if not splits:
        return recipe
    values = recipe.to_dict()
    if shares := values["data"]["split"]:  # a split that is given is not cut from train
        pairs = zip(("", "valid", "test"), shares, strict=False)
        values["data"]["split"] = [0 if name in splits else share for name, share in pairs]
    data = Recipe.from_dict(values | {"data": values["data"] | splits}).data
    return recipe.model_copy(update={"data": data})
