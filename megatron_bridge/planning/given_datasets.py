"""Datasets that a program hands over, in place of files that a recipe names."""

from collections.abc import Mapping
from typing import Any

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.sources import GIVEN
from megatron_bridge.errors import InputError

Datasets = Mapping[str, Any]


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
