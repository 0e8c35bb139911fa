"""Checks a whole recipe before any rank starts, and without importing torch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_bridge.checkpoint.run_folder import folder_problems
from megatron_bridge.config.loading import Overrides, read_values
from megatron_bridge.config.recipe import Recipe, valid_sections
from megatron_bridge.config.sections.loss import LossConfig
from megatron_bridge.config.sections.sources import GIVEN
from megatron_bridge.config.units import Interval
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.timeline import Timeline
from megatron_bridge.data.sources.checks import source_problems
from megatron_bridge.errors import InputError, RecipeError
from megatron_bridge.losses import Loss
from megatron_bridge.planning.hook_catalog import HookCatalog
from megatron_bridge.planning.hook_setup import (
    GivenHooks,
    build_hooks,
    collect_hooks,
    hooks_from_entries,
    self_contained,
)
from megatron_bridge.planning.loss_setup import GivenLoss, build_loss
from megatron_bridge.planning.recipe_checks import section_problems
from megatron_bridge.planning.resume_checks import check_resume_or_start

if TYPE_CHECKING:
    from megatron_bridge.data.sources.corpus import Corpus

Datasets = Mapping[str, Any]


@dataclass(frozen=True)
class Plan:
    """A recipe that is known to work, with all that follows from it."""

    recipe: Recipe
    hooks: dict[str, Hook]
    loss: Loss
    corpus: "Corpus"
    timeline: Timeline
    given_hooks: tuple[str, ...]
    """The names of those that the caller gave, which the recipe does not hold."""

    @property
    def vocab_size(self) -> int:
        return self.corpus.vocab_size

    def recipe_file(self) -> str:
        """The text of the run's `recipe.yaml`."""
        given = ", ".join(f"{n} ({type(self.hooks[n]).__name__})" for n in self.given_hooks)
        note = " ".join(f"# These hooks were given in Python, and are not here: {given}".split())
        return f"{note}\n" * bool(given) + self.recipe.to_yaml()


def load_recipe(source: str | Path, overrides: Overrides, world_size: int) -> Recipe:
    """Like `Recipe.load`, but a faulty recipe's error also holds all else that is wrong with it."""
    values = read_values(source, overrides)
    try:
        return Recipe.from_dict(values)
    except RecipeError as error:
        sections = valid_sections(values)
        more = list(source_problems(sections["data"], ())) if "data" in sections else []
        more += section_problems(sections, world_size)
        more += hooks_from_entries(sections["hooks"], HookCatalog())[1]
        raise RecipeError(*dict.fromkeys([*error.problems, *more])) from None


def open_data(
    source: str | Path, overrides: Overrides, workers: int | None = None
) -> tuple[Recipe, "Corpus"]:
    """A recipe's data alone, whatever its layout and hooks."""
    recipe = Recipe.load(source, overrides)
    from megatron_bridge.data.sources.corpus import open_corpus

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
    problems = list(section_problems(dict(recipe), world_size))
    if to_train:
        problems += folder_problems(recipe.run_dir)
    given = collect_hooks(given_hooks)
    try:
        hooks, terms, loss_section = _build(recipe, given, loss, problems)
    except RecipeError as error:  # otherwise, opening the corpus looks for its files
        raise RecipeError(*source_problems(recipe.data, datasets), *error.problems) from None
    from megatron_bridge.data.sources.corpus import (
        open_corpus,  # a bad recipe need not wait for NumPy
    )

    corpus = open_corpus(recipe, datasets)
    timeline = Timeline(recipe.train, recipe.model.seq_length, corpus.size("train"))
    if timeline.epoch_size is None and (problems := list(_intervals_in_epochs(hooks))):
        raise RecipeError(*problems)
    timeline.lr_schedule_lengths(recipe.scheduler, timeline.end()[0])  # for its checks
    callers = set(map(id, given.values() if isinstance(given, dict) else given))
    own = {name: hook for name, hook in hooks.items() if id(hook) not in callers}
    recipe = self_contained(recipe, own).model_copy(update={"loss": loss_section})
    plan = Plan(recipe, hooks, terms, corpus, timeline, tuple(n for n in hooks if n not in own))
    if to_train:
        check_resume_or_start(recipe, corpus)
    return plan


def check_apart_from_data(recipe: Recipe, world_size: int) -> dict[str, Hook]:
    """Those checks of `make_plan` that hold on any machine. Returns the hooks, in order."""
    problems = list(section_problems(dict(recipe), world_size))
    return _build(recipe, (), None, problems)[0]


def _build(
    recipe: Recipe, given_hooks: GivenHooks, given_loss: GivenLoss, found: list[str]
) -> tuple[dict[str, Hook], Loss, LossConfig]:
    """Raises their problems together with those `found` before."""
    problems = list(found)
    try:
        hooks = build_hooks(recipe, given_hooks)
    except RecipeError as error:
        problems += error.problems
    try:
        loss, loss_section = build_loss(recipe, given_loss)
    except RecipeError as error:
        problems += error.problems
    if problems:
        raise RecipeError(*problems)
    return hooks, loss, loss_section


def _intervals_in_epochs(hooks: Mapping[str, Hook]) -> Iterator[str]:
    for name, hook in hooks.items():
        for key, value in vars(hook).items():
            if isinstance(value, Interval) and value.unit == "epochs":
                yield f"hooks.{name}.{key}: a stream's length is unknown. Count steps or samples."


def with_datasets(recipe: Recipe, datasets: Datasets) -> Recipe:
    """A name that the recipe has as `python:NAME` stands there. Any other replaces a split."""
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
    if shares := values["data"]["split"]:  # a split that is given is no longer cut from train
        pairs = zip(("", "valid", "test"), shares, strict=False)
        values["data"]["split"] = [0 if name in splits else share for name, share in pairs]
    data = Recipe.from_dict(values | {"data": values["data"] | splits}).data
    return recipe.model_copy(update={"data": data})
