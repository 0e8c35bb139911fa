"""The dry run behind `check`: as much of a plan as this machine can make, without torch."""

from contextlib import suppress
from dataclasses import dataclass

from megatron_bridge.checkpoint import listing
from megatron_bridge.config.loading import Overrides, read_values
from megatron_bridge.config.recipe import (
    MegatronFolder,
    Recipe,
    home_of,
    valid_sections,
)
from megatron_bridge.convert.megatron.index import read_megatron_index
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.shapes import parameter_shapes
from megatron_bridge.core.timeline import Timeline
from megatron_bridge.errors import InputError, RecipeError
from megatron_bridge.planning.from_checkpoint.record_rules import released_splits
from megatron_bridge.planning.from_checkpoint.trunk import Ancestry, find_ancestry, timeline_of
from megatron_bridge.planning.loss_setup import with_pairs
from megatron_bridge.planning.plan import Plan, check_apart_from_data, make_plan


@dataclass(frozen=True)
class Preview:
    recipe: Recipe
    world_size: int
    hooks: dict[str, Hook]
    vocab_size: int | None
    plan: Plan | None
    """None if the data was left out."""
    left_out: list[str]
    """The reasons why the data was left out."""
    ancestry: Ancestry | None
    """None if the data was left out, and the trunk cannot be read here either."""

    @property
    def dp(self) -> int:
        return self.world_size // self.recipe.parallel.replica_size

    @property
    def timeline(self) -> Timeline | None:
        """None if the duration depends on data or a trunk that was left out."""
        if self.plan is not None:
            return self.plan.timeline
        if self.recipe.train.train_epochs or self.ancestry is None:
            return None
        return timeline_of(self.recipe, None, self.ancestry)


def fewest_ranks(source: str, overrides: Overrides) -> int:
    parallel = valid_sections(read_values(source, overrides)).get("parallel")
    return int(parallel.fewest_ranks) if parallel else 1


def preview(recipe: Recipe, world_size: int, read_data: bool | None = None) -> Preview:
    """By default the data is read if it is available. Writes nothing in the run's folder."""
    recipe = with_pairs(recipe)
    if not read_data:
        hooks = check_apart_from_data(recipe, world_size)
        vocab_size, left_out = _probe_data(recipe, wants_data=read_data is None)
        if left_out:
            ancestry = None
            with suppress(InputError):
                ancestry = find_ancestry(recipe)
            return Preview(recipe, world_size, hooks, vocab_size, None, left_out, ancestry)
    plan = make_plan(recipe, (), world_size)
    is_new = recipe.branch_from is None and not listing.committed(home_of(recipe))
    if isinstance(recipe.init_from, MegatronFolder) and is_new:
        index = read_megatron_index(recipe.init_from.path).without_padding(plan.vocab_size)
        try:
            index.check_holds(parameter_shapes(recipe.model, plan.vocab_size))
        except InputError as error:
            raise RecipeError(f"init_from: {error}") from None
    return Preview(plan.recipe, world_size, plan.hooks, plan.vocab_size, plan, [], plan.ancestry)


def _probe_data(recipe: Recipe, wants_data: bool) -> tuple[int | None, list[str]]:
    """The size of the vocabulary, and the reasons to leave the data out."""
    # Imported late, so that a faulty recipe is refused before NumPy loads.
    from megatron_bridge.data.sources.availability import obstacles
    from megatron_bridge.data.tokenizers import load_tokenizer

    stated = recipe.model.vocab_size
    reasons = [] if wants_data else ["--no-data was given."]
    if stated and not wants_data:
        return stated, reasons
    try:
        tokenizer = load_tokenizer(recipe.data.tokenizer, recipe.data.tokenizer_revision)
    except InputError as error:
        return stated, [*reasons, str(error)]
    vocab_size = recipe.model.vocabulary_for(tokenizer.vocab_size)
    return vocab_size, reasons or obstacles(recipe, tokenizer, released_splits(recipe))
