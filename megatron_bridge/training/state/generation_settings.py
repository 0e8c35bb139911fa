"""Finds the generation settings of the model that a run started from."""

import json
from contextlib import suppress
from dataclasses import replace

from megatron_bridge.checkpoint import listing
from megatron_bridge.checkpoint.manifest import Manifest
from megatron_bridge.config.recipe import Recipe, home_of, starting_checkpoints
from megatron_bridge.convert.huggingface.generation_config import (
    Settings,
    published_settings,
    stored_settings,
    with_stop_tokens,
)
from megatron_bridge.data.records.chat_template import load_chat_template
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.errors import InputError
from megatron_bridge.planning.plan import Plan
from megatron_bridge.storage.object_store import suppress_unless_outage


def inherited_settings(recipe: Recipe, world: World) -> Settings | None:
    """None if they cannot be read now. An export then tries again, and says so. A collective."""
    if not recipe.model.reads_tokens or recipe.model.is_encoder:
        return {}
    return world.from_main(_find(recipe) if world.ranks.is_main else None)


def with_generation_config(plan: Plan, inherited: Settings | None) -> Plan:
    """The plan with what its checkpoints are to store: `inherited`, and the run's stop tokens."""
    if inherited is None:
        return plan
    tokenizer = plan.corpus.tokenizer
    template = load_chat_template(plan.recipe.data.chat_template, tokenizer)
    settings = with_stop_tokens(inherited, tokenizer, template)
    return replace(plan, generation_config=json.dumps(settings))


def _find(recipe: Recipe) -> Settings | None:
    recipes = [recipe.to_dict()]
    if (earlier := _earlier_checkpoint(recipe)) is not None:
        if (stored := stored_settings(earlier)) is not None:
            return stored
        recipes.insert(0, earlier.recipe)
    for each in [each for each in recipes if each["model"].get("pretrained")] or recipes[-1:]:
        with suppress(InputError):
            return published_settings(each)
    return None


def _earlier_checkpoint(recipe: Recipe) -> Manifest | None:
    """The one that the run resumes or starts from. Loading it reports whatever is wrong with it."""
    with suppress_unless_outage(InputError):
        if own := next(listing.manifests_newest_first(home_of(recipe)), None):
            return own
        if starts := starting_checkpoints(recipe.branch_from or recipe.init_from):
            return listing.open_newest(starts[-1])[1]
    return None
