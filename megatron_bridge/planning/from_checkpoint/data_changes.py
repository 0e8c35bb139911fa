"""Compares a recipe's training data with a checkpoint's, for a resume or a branch."""

import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from megatron_bridge.checkpoint.manifest import Manifest
from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.data import DataConfig
from megatron_bridge.config.sections.train import TrainConfig
from megatron_bridge.core.progress import Source
from megatron_bridge.errors import InputError

if TYPE_CHECKING:
    from megatron_bridge.data.loading.continuation import Carried, Continuation
    from megatron_bridge.data.sources.corpus import Corpus


def refused_at_resume(recipe: Recipe, corpus: "Corpus", manifest: Manifest) -> Iterator[str]:
    """The changes of data that would alter the run's past. The tokenizer must be the same.

    Validation and test data may change, and so may training sources that have supplied nothing.
    """
    found = _continuation(recipe, corpus, manifest, branching=False)
    changed_sources = list(_source_changes(recipe, manifest, found))
    yield from changed_sources or _blend_changes(recipe, corpus, manifest, found)
    yield from _request_problems(corpus, found)


def refused_at_branch(recipe: Recipe, corpus: "Corpus", manifest: Manifest) -> Iterator[str]:
    """The tokenizer must be the same."""
    return _request_problems(corpus, _continuation(recipe, corpus, manifest, branching=True))


def branch_notes(recipe: Recipe, corpus: "Corpus", manifest: Manifest) -> list[str]:
    """What `Feed.branch` does with each source and with the weights, as lines for the log."""
    if manifest.tokenizer != corpus.tokenizer.fingerprint:
        raise InputError(
            "a branch needs its trunk's tokenizer, to find its place in the data. "
            f"Set data.tokenizer to {manifest.recipe['data']['tokenizer']}."
        )
    found = _continuation(recipe, corpus, manifest, branching=True)
    notes = [f"source {each.source.name}: {_fate(each, found)}" for each in found.carried]
    notes += [f"source {found.before[index].name}: dropped" for index in _dropped(found)]
    if found.ends_request:
        notes.append("blend: the recipe's new weights replace those that a hook asked for")
    elif found.anchor.shares:
        notes.append("blend: the weights that a hook asked for stay in force")
    elif found.has_other_weights:
        notes.append("blend: the recipe's new weights hold from here on")
    return notes


def _continuation(
    recipe: Recipe, corpus: "Corpus", manifest: Manifest, branching: bool
) -> "Continuation":
    # Imported late, so that a faulty recipe is refused before NumPy loads.
    from megatron_bridge.data.loading.continuation import continuation

    return continuation(manifest, corpus, recipe.seed, branching=branching)


def _dropped(found: "Continuation") -> list[int]:
    return sorted(set(range(len(found.before))) - {each.before for each in found.carried})


def _source_changes(recipe: Recipe, manifest: Manifest, found: "Continuation") -> Iterator[str]:
    stored = DataConfig.model_validate(manifest.recipe["data"]).train
    was = [
        f"{stored[index].path} ({found.before[index].fingerprint})"
        for index in _dropped(found)
        if found.supplied[index]
    ]
    now = (
        f"{source.path} ({each.source.fingerprint})"
        for source, each in zip(recipe.data.train, found.carried, strict=True)
        if each.before is None
    )
    for before, after in zip(
        was, itertools.chain(now, itertools.repeat("no source")), strict=False
    ):
        yield f"data.train: {before} -> {after}"
    # The blend breaks ties by the order of the list.
    used = [each.before for each in found.carried if each.before is not None and each.samples]
    if used != sorted(used):
        names = ", ".join(found.before[index].name for index in sorted(used))
        yield f"data.train: its sources are in another order. List them as before: {names}."


def _blend_changes(
    recipe: Recipe, corpus: "Corpus", manifest: Manifest, found: "Continuation"
) -> Iterator[str]:
    """Blend weights may change only if no sample would be repeated or skipped."""
    position, given = found.anchor.start, found.anchor.counts.tolist()
    advice = f"To change weights from here on, use a schedule: {{0: OLD, {position}: NEW}}"
    if found.recomputed is None:
        yield "data.train: a blend that a hook asked for has a source that is gone. Put it back."
    elif found.recomputed != given:
        if recipe.data.fixed_shares is True:
            sizes = TrainConfig.model_validate(manifest.recipe["train"]).batch_sizes.values()
            advice += f". To change the batch size, set data.fixed_shares={math.gcd(*sizes)}"
        yield (
            f"data.train: its sources have given {given} samples, and under "
            f"this blend it would be {found.recomputed}. {advice}."
        )
    elif found.ends_request and not corpus.blend.changes_at(position):
        yield f"data.train: its weights have changed, and a hook's blend is in force. {advice}."


def _request_problems(corpus: "Corpus", found: "Continuation") -> Iterator[str]:
    """A requested blend was checked against the `fixed_shares` of the job that asked for it."""
    if found.anchor.shares:
        sources = [Source(name=part.name, size=part.size) for part in corpus.splits["train"]]
        try:
            corpus.blend.check_shares(found.anchor.shares, sources)
        except InputError as error:
            yield f"data.fixed_shares: a blend that a hook asked for is in force, and {error}"


def _fate(each: "Carried", found: "Continuation") -> str:
    if each.before is None:
        return "new, begins at its start"
    source, before = each.source, found.before[each.before]
    supplied = found.supplied[each.before]
    if each.way == "same samples":
        return f"goes on after {supplied:,} samples"
    if each.way == "same documents":
        return f"goes on after {supplied:,} samples, with the same document in each as before"
    if each.way == "cut anew":
        return "goes on with the documents that it has not read to their end, cut into new samples"
    if each.way == "restarted":
        return "begins at its start, since other readers or another shuffle_buffer reorder a stream"
    said = (
        f"goes on after {supplied / before.size:.4g} epochs, which were {supplied:,} samples and "
        f"are now {each.samples:,}"
    )
    if supplied % before.size:
        said += (
            f". Its {source.size:,} samples are shuffled anew, so the rest of this epoch repeats "
            "some data, and leaves out as much"
        )
    return said
