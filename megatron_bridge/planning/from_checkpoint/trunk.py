"""Finds the checkpoint that `branch_from` names, and what a branch has behind it."""

from dataclasses import dataclass, field

from megatron_bridge.checkpoint import listing
from megatron_bridge.checkpoint.manifest import Manifest, Parent
from megatron_bridge.checkpoint.parts import open_checkpoint, run_folder_of
from megatron_bridge.config.recipe import Recipe, home_of, tokens_per_sample
from megatron_bridge.config.sections.data import DataConfig
from megatron_bridge.config.sections.transformers_model import read_model
from megatron_bridge.core.timeline import Past, Timeline
from megatron_bridge.errors import InputError, RecipeError
from megatron_bridge.storage.locations import Location, locate
from megatron_bridge.storage.object_store import Unreachable, suppress_unless_outage


@dataclass(frozen=True)
class Trunk:
    """The checkpoint of another run that a branch's first job loads."""

    path: Location
    manifest: Manifest


@dataclass(frozen=True)
class Ancestry:
    """It is empty unless the run is a branch."""

    parent: Parent | None = None
    past: Past = field(default_factory=Past)
    trunk: Trunk | None = None
    """None once the branch has a checkpoint of its own."""


def find_trunk(recipe: Recipe) -> Trunk | None:
    """The checkpoint to branch from now, which changes while the trunk is running."""
    if recipe.branch_from is None or listing.committed(home_of(recipe)):
        return None
    given = locate(recipe.branch_from)
    if given.is_symlink() and given.parent.name != "checkpoints":  # such as a link `latest`
        given = given.resolve()
    try:
        return Trunk(*open_checkpoint(given))
    except Unreachable:
        raise
    except InputError as error:
        raise RecipeError(f"branch_from: {error}") from None


def manifest_of_trunk(recipe: Recipe) -> Manifest | None:
    """For a reader that leaves it to the plan to report a trunk that cannot be read."""
    with suppress_unless_outage(InputError):
        if trunk := find_trunk(recipe):
            return trunk.manifest
    return None


def find_ancestry(recipe: Recipe) -> Ancestry:
    if trunk := find_trunk(recipe):
        run, step = run_folder_of(trunk.path), trunk.manifest.progress.step
        parent = Parent(run=str(run), checkpoint=str(trunk.path), step=step)
        return Ancestry(parent, _past_of_trunk(recipe, trunk.manifest), trunk)
    own = next(listing.manifests_newest_first(home_of(recipe)), None)
    if not (own and own.feed and (start := own.feed.branch)):
        return Ancestry()
    since = (own.progress.samples - start.samples) * _stored_tokens_per_sample(own)
    tokens, lengths = own.progress.tokens - since, own.optimizer.earlier_lengths
    return Ancestry(own.parent, Past(start.step, start.samples, tokens, lengths))


def timeline_of(recipe: Recipe, epoch_size: int | None, ancestry: Ancestry) -> Timeline:
    return Timeline(recipe.train, tokens_per_sample(recipe), epoch_size, ancestry.past)


def _past_of_trunk(recipe: Recipe, manifest: Manifest) -> Past:
    progress, lengths = manifest.progress, manifest.optimizer.earlier_lengths
    if (length := _stored_tokens_per_sample(manifest)) != tokens_per_sample(recipe):
        lengths += ((manifest.optimizer.updated_samples, length),)
    return Past(progress.step, progress.samples, progress.tokens, lengths)


def _stored_tokens_per_sample(manifest: Manifest) -> int:
    rows = DataConfig.model_validate(manifest.recipe["data"]).rows_per_sample
    return read_model(manifest.recipe["model"]).seq_length * rows
