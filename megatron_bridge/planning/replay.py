"""Reconstructs the samples of any step, past or future, without a model or ranks."""

import itertools
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from megatron_bridge.checkpoint import listing
from megatron_bridge.checkpoint.manifest import Damaged, Manifest, read_manifest
from megatron_bridge.checkpoint.run_folder import read_metrics, read_rollbacks
from megatron_bridge.config.recipe import Recipe, home_of
from megatron_bridge.config.sections.train import DURATIONS
from megatron_bridge.data.loading.continuation import continuation
from megatron_bridge.data.loading.feed import Feed, read_rows
from megatron_bridge.data.loading.order_metrics import steer_as_logged
from megatron_bridge.data.loading.stream_cursor import Peers
from megatron_bridge.data.sampling.samples import Sample, SampleSet
from megatron_bridge.data.sources.corpus import Corpus
from megatron_bridge.data.tokenizers import Tokenizer
from megatron_bridge.errors import InputError
from megatron_bridge.planning.from_checkpoint.data_changes import refused_at_resume
from megatron_bridge.planning.from_checkpoint.trunk import find_ancestry, timeline_of
from megatron_bridge.storage.locations import Location


@dataclass(frozen=True)
class SeenDocument:
    origins: list[str]
    passages: list[tuple[str, bool]]
    """Its text in pieces, each with whether the loss mask includes it."""


@dataclass(frozen=True)
class SeenSample:
    sample_id: int
    source: str
    documents: list[SeenDocument]
    tokens: list[int]
    labels: list[int]
    loss_mask: list[float]


def samples_of_step(recipe: Recipe, corpus: Corpus, step: int) -> list[SeenSample]:
    """Follows the batch sizes, rollbacks and hooks' requests that the run's folder records."""
    home = home_of(recipe)
    before, after = _checkpoints_around(step, recipe, home)
    if recipe.branch_from is not None and not (before or after):
        raise InputError(
            "a branch's samples are known from its first checkpoint on. Start it, and ask again."
        )
    skipped = [each.skipped for each in read_rollbacks(home)]
    lines = read_metrics(home)
    start = _start_of(step, before, after)
    samples, count = _batch_of(step, recipe, corpus, start, lines)
    before, after = (m if m and _fits(m, recipe, corpus) else None for m in (before, after))
    with closing(_feed_at(samples, recipe, corpus, before, after)) as feed:
        # Requests that no checkpoint remembers.
        for line in lines:
            is_step = "batch_size" in line and start[0] < line["step"] <= step
            if is_step and line["samples"] > feed.order.stored.samples:
                steer_as_logged(feed, line, skipped)
        draw = feed.draw(samples, count, skipped)
        stored, streamed = read_rows(feed.parts, draw), feed.consume(draw)
    rows = [a or b for a, b in zip(stored, streamed, strict=True)]
    if corpus.masking:
        rows = corpus.masking.apply(draw, rows)
    seen = []
    for sample, source, _, index, sample_id, _ in zip(
        rows, *(a.tolist() for a in draw), strict=True
    ):
        assert sample is not None
        part = corpus.splits["train"][source]
        if isinstance(part.content, SampleSet):
            sample = sample._replace(origins=part.content.origins(index))
        if recipe.model.reads_tokens:
            seen.append(_decode(sample, sample_id, part.name, corpus.tokenizer))
            if sample.rejected:
                rejected = sample.rejected._replace(origins=sample.origins)
                seen.append(_decode(rejected, sample_id, part.name, corpus.tokenizer))
        else:
            text = "\n".join(f"{name}: {value}" for name, value in (sample.extras or {}).items())
            item = SeenDocument(list(sample.origins), [(text, True)])
            seen.append(SeenSample(sample_id, part.name, [item], [], [], []))
    return seen


def _checkpoints_around(
    step: int, recipe: Recipe, home: Location
) -> tuple[Manifest | None, Manifest | None]:
    """The newest checkpoint before the step, as any rollback to it left it, and the next one."""
    after = None
    for manifest in listing.manifests_newest_first(home):
        if manifest.recipe["seed"] != recipe.seed:
            return None, None
        if manifest.progress.step < step:
            path = listing.checkpoint_path(home, manifest.progress.step)
            with suppress(Damaged):
                manifest = read_manifest(listing.kept_by_rollback(path) or path)
            return manifest, after
        after = manifest
    return None, after


def _start_of(step: int, before: Manifest | None, after: Manifest | None) -> tuple[int, int]:
    """The latest counts of steps and samples that are known from before the step."""
    if before:
        return before.progress.step, before.progress.samples
    if not (branch := after and after.feed and after.feed.branch):
        return 0, 0
    if step <= branch.step:
        raise InputError(
            f"this run branched off after step {branch.step}. For step {step}, give its trunk."
        )
    return branch.step, branch.samples


def _fits(manifest: Manifest, recipe: Recipe, corpus: Corpus) -> bool:
    """With overrides that a resume would refuse, the order is that of a new run."""
    return not any(refused_at_resume(recipe, corpus, manifest))


def _feed_at(
    samples: int, recipe: Recipe, corpus: Corpus, before: Manifest | None, after: Manifest | None
) -> Feed:
    """With the order that held after `samples` samples, or else the latest known before that."""
    if after:
        streams = (
            continuation(before, corpus, recipe.seed, branching=False).streams if before else {}
        )
        feed = Feed(corpus, recipe.seed, Peers())
        feed.load_state_dict(after)
        if feed.go_back(samples, streams):
            return feed
        if feed.order.branch and not before:
            raise InputError(
                "no checkpoint of this branch records the order of its data that far back. "
                f"Give a step after {after.progress.step}."
            )
    feed = Feed(corpus, recipe.seed, Peers())
    if before:
        feed.load_state_dict(before)
    return feed


def _batch_of(
    step: int, recipe: Recipe, corpus: Corpus, start: tuple[int, int], lines: list[dict[str, Any]]
) -> tuple[int, int]:
    """How many samples come before the step, and how many it has."""
    done, samples = start
    for line in lines:
        if line["step"] == step and "batch_size" in line:
            return line["samples"] - line["batch_size"], line["batch_size"]
        if done < line["step"] < step:
            done, samples = line["step"], line["samples"]
    timeline = timeline_of(recipe, corpus.size("train"), find_ancestry(recipe))
    if step > (last := timeline.end(done, samples)[0]):
        raise InputError(f"the run ends at step {last}. Give a step up to that.")
    up_to_it = dict.fromkeys(DURATIONS) | {"train_iters": step - 1}
    shortened = replace(timeline, train=recipe.train.model_copy(update=up_to_it))
    _, samples = shortened.end(done, samples)
    return samples, timeline.batch_size(samples)


def _decode(sample: Sample, sample_id: int, source: str, tokenizer: Tokenizer) -> SeenSample:
    tokens, labels = sample.tokens.tolist(), sample.labels.tolist()
    weights = np.ones(len(tokens)) if sample.loss_mask is None else sample.loss_mask
    mask = weights.astype(float).tolist()
    origins = list(sample.origins)
    documents = []
    edges = list(itertools.accumulate(sample.document_lengths, initial=0))
    for number, (start, stop) in enumerate(itertools.pairwise(edges)):
        # The first token is not a label. It is marked like the second, so as not to split a word.
        marked = list(zip(labels[start:stop], map(bool, mask[start:stop]), strict=True))
        if marked and not sample.is_masked:
            marked.insert(0, (tokens[start], marked[0][1]))
        passages = [
            (tokenizer.decode([token for token, _ in stretch]), trained)
            for trained, stretch in itertools.groupby(marked, key=lambda each: each[1])
        ]
        own = origins if len(edges) == 2 else origins[number : number + 1]
        documents.append(SeenDocument(own, passages))
    return SeenSample(sample_id, source, documents, tokens, labels, mask)
