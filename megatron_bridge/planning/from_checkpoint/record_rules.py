"""Finds the splits that a run reads by the record rules of the release that started it."""

from contextlib import suppress

from megatron_bridge.checkpoint import listing
from megatron_bridge.checkpoint.manifest import RELEASED_RULES, Damaged, Manifest, read_manifest
from megatron_bridge.config.recipe import Recipe, home_of
from megatron_bridge.config.sections.base import Split
from megatron_bridge.config.sections.data import DataConfig
from megatron_bridge.errors import InputError
from megatron_bridge.planning.from_checkpoint.trunk import manifest_of_trunk
from megatron_bridge.storage.object_store import suppress_unless_outage


def released_splits(recipe: Recipe, to_train: bool = True) -> set[Split]:
    """A split that the run did not have is read by today's rules.

    So is one that an evaluation is given other sources for. A resume cannot go by the paths, since
    the files may have moved. A branch takes its trunk's rules.
    """
    if recipe.data.pairs or not (manifest := _newest_manifest(recipe) or manifest_of_trunk(recipe)):
        return set()
    rules = dict.fromkeys(manifest.data, RELEASED_RULES) | manifest.record_rules
    splits = {split for split, number in rules.items() if number == RELEASED_RULES}
    if to_train:
        return splits
    stored = DataConfig.model_validate(manifest.recipe["data"]).sources
    kept = {source.path for split in splits for source in stored.get(split, ())}
    now = recipe.data.sources
    return {split for split in now if all(source.path in kept for source in now[split])}


def _newest_manifest(recipe: Recipe) -> Manifest | None:
    """`run_dir` is the checkpoint itself when one that was copied out of its run is evaluated."""
    with suppress_unless_outage(InputError):  # there is none, or a resume will report it
        for path in reversed(listing.checkpoints_at(home_of(recipe))):
            with suppress(Damaged):
                return read_manifest(path)
    return None
