"""A run's splits, each made of sources that are cut into samples."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from megatron_bridge.config.errors import InputError, RecipeError
from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections import Split
from megatron_bridge.config.sources import SourceConfig, source_names
from megatron_bridge.core.seeds import derive_seed
from megatron_bridge.core.sources import Source
from megatron_bridge.data.blend import Blend
from megatron_bridge.data.masking import Masking
from megatron_bridge.data.packing import Rules, arrange_in_cache, keeps_documents_whole
from megatron_bridge.data.samples import Sample, Samples, Windows
from megatron_bridge.data.sources import Items, Opener
from megatron_bridge.data.stores.base import Range, TokenStore
from megatron_bridge.data.strategies import make_blend
from megatron_bridge.data.streams import Stream
from megatron_bridge.data.tokenizers import Tokenizer, load_tokenizer
from megatron_bridge.data.workers import usable_cores

# Every rank of a node may be tokenising a part of its own.
_MOST_WORKERS_UNASKED = 16


@dataclass(frozen=True)
class Part:
    """What one source gives to one split."""

    name: str
    content: Samples | Stream
    fingerprint: str
    """Of its samples, wherever its files now lie."""
    store: TokenStore | None = None
    """All the source's tokens, if it has them in a row."""

    @property
    def size(self) -> int | None:
        return None if isinstance(self.content, Stream) else len(self.content)


@dataclass(frozen=True)
class Corpus:
    splits: dict[Split, tuple[Part, ...]]
    blend: Blend
    tokenizer: Tokenizer
    vocab_size: int
    """The model's."""
    shuffle_window: int | None
    notes: list[str]
    """What its user should be told, once."""
    masking: Masking | None = None
    """For an encoder."""

    def size(self, split: Split) -> int | None:
        """In samples. With a stream it is unknown."""
        sizes = [part.size for part in self.splits[split]]
        return None if None in sizes else sum(filter(None, sizes))

    @property
    def fingerprints(self) -> dict[Split, str]:
        shuffled = f", shuffled by {self.shuffle_window}" if self.shuffle_window else ""
        return {
            split: "; ".join(part.fingerprint + shuffled * (split == "train") for part in parts)
            for split, parts in self.splits.items()
        }

    def first_sample(self) -> Sample | None:
        """Of a Python dataset, if there is one: it shows which fields a batch has."""
        for part in itertools.chain(*self.splits.values()):
            if isinstance(part.content, Samples) and part.store is None:
                return part.content.read(*np.zeros((2, 1), np.int64))[0]
        return None

    @contextmanager
    def read_by_workers(self, count: int) -> Iterator[None]:
        """Enter this before there are threads or a CUDA context, which forks cannot inherit."""
        with ExitStack() as stack:
            for part in itertools.chain(*self.splits.values()) if count else ():
                if isinstance(part.content, Samples):
                    stack.enter_context(part.content.read_by_workers(count))
            yield


def open_corpus(
    recipe: Recipe, datasets: Mapping[str, Any] | None = None, workers: int | None = None
) -> Corpus:
    """Tokenise what is not cached yet, and check that every source holds a sample."""
    config = recipe.data
    tokenizer = load_tokenizer(config.tokenizer, config.tokenizer_revision)
    vocab_size = recipe.model.vocab_size or tokenizer.vocab_size
    if vocab_size < tokenizer.vocab_size:
        raise RecipeError(
            f"model.vocab_size: {vocab_size} is less than the tokenizer's "
            f"{tokenizer.vocab_size}. Raise it, or remove it."
        )
    masking = Masking.of(recipe, tokenizer, vocab_size) if recipe.model.is_encoder else None
    opener = Opener(
        config,
        tokenizer,
        seq_length=recipe.model.seq_length,
        vocab_size=vocab_size,
        datasets=datasets or {},
        workers=workers or min(usable_cores(), _MOST_WORKERS_UNASKED),
        masks=masking is not None,
    )
    splits: dict[Split, tuple[Part, ...]] = {}
    problems, notes = [], list[str]()
    for named, sources in config.sources.items():
        for index, (source, name) in enumerate(zip(sources, source_names(sources), strict=True)):
            shares: dict[Split, float] = config.shares if named == "train" else {named: 1.0}
            try:
                cutter = Cutter(recipe, opener, vocab_size, source, name, shares, notes)
                for split, part in cutter.parts(may_stream=named == "train"):
                    splits[split] = (*splits.get(split, ()), part)
            except InputError as error:
                problems.append(f"{config.key_of(named, index)}: {error}")
    if problems:
        raise RecipeError(*problems)
    sizes = [Source(name=part.name, size=part.size) for part in splits["train"]]
    blend = make_blend(config, sizes, list(recipe.train.batch_sizes.values()), notes)
    return Corpus(splits, blend, tokenizer, vocab_size, config.shuffle_window, notes, masking)


@dataclass(frozen=True)
class Cutter:
    """Divides one source among the splits, and into samples."""

    recipe: Recipe
    opener: Opener
    vocab_size: int
    source: SourceConfig
    name: str
    shares: dict[Split, float]
    notes: list[str]

    def parts(self, may_stream: bool) -> Iterator[tuple[Split, Part]]:
        if not self.recipe.model.reads_tokens:
            yield from self._items(self.opener.open_arrays(self.source).dataset)
            return
        opened = self.opener.open(self.source, may_stream)
        if isinstance(opened, Stream):
            if len(self.shares) > 1:
                raise InputError(
                    "data.split cannot divide a stream, whose length is unknown. Give data.valid."
                )
            yield "train", Part(self.name, opened, _describe(opened))
        elif isinstance(opened, Items):
            yield from self._items(opened.dataset)
        else:
            yield from self._tokens(opened)

    def _items(self, dataset: Any) -> Iterator[tuple[Split, Part]]:
        from megatron_bridge.data.python_datasets import ArraySamples, DatasetSamples  # and torch

        kind = DatasetSamples if self.recipe.model.reads_tokens else ArraySamples
        size = min(len(dataset), self.source.max_records or len(dataset))
        for split, (start, stop) in self._ranges(self._edges(size)):
            if start == stop:
                raise InputError(f"{self._share(split)} has no items. Give more of them.")
            seed, length = derive_seed(self.recipe.seed, split), self.recipe.model.seq_length
            items = range(start, stop)
            samples = kind(
                dataset, self.source.path, items, length, self.vocab_size, seed, self._shift
            )
            yield split, Part(self.name, samples, f"items {start} to {stop} of {size}")

    def _tokens(self, store: TokenStore) -> Iterator[tuple[Split, Part]]:
        config, length = self.recipe.data, self.recipe.model.seq_length
        whole = not self._shift or keeps_documents_whole(
            store, config.whole_documents, config.packing
        )
        edges = self._edges(store.length)
        if whole:
            edges[1:-1] = [_document_start_near(store, edge, length) for edge in edges[1:-1]]
        for split, (start, stop) in self._ranges(edges):
            samples: Samples = Windows(store, (start, stop), length, config.packing)
            rules, long = Rules(length, config.packing, config.too_long, self._shift).for_(store), 0
            if whole:
                samples, long = arrange_in_cache(store, (start, stop), rules, self.opener.cache)
            if long and not samples:
                raise InputError(
                    f"every document of {self._share(split)} is too long. Raise model.seq_length."
                )
            if long and rules.too_long != "divide":
                self.notes.append(
                    f"{long:,} documents of {self._share(split)} are longer than model.seq_length, "
                    f"and data.too_long is {rules.too_long}."
                )
            if not samples:
                raise InputError(
                    f"{self._share(split)} has {stop - start} tokens, but one sample takes "
                    f"{2 if whole else length + 1}. Give more text, or lower model.seq_length."
                )
            described = f"tokens {start} to {stop} of {store.digest[:16]}"
            described += ", packed" * config.packing + f", whole in {len(samples)} samples" * whole
            described += f", {rules.too_long}" * (long > 0)
            yield split, Part(self.name, samples, described, store)

    @property
    def _shift(self) -> int:
        return 0 if self.recipe.model.is_encoder else 1

    def _edges(self, size: int) -> list[int]:
        totals = list(itertools.accumulate(Fraction(str(each)) for each in self.shares.values()))
        return [0, *(size * total // totals[-1] for total in totals)]

    def _ranges(self, edges: list[int]) -> Iterator[tuple[Split, Range]]:
        return zip(self.shares, itertools.pairwise(edges), strict=True)

    def _share(self, split: Split) -> str:
        return f"the {split} share (data.split) of " * (len(self.shares) > 1) + self.source.path


def _document_start_near(store: TokenStore, offset: int, seq_length: int) -> int:
    """Any document that fits in a sample then lies in one split."""
    starts = store.document_starts(max(0, offset - seq_length - 1), offset + 1)
    return int(starts[-1]) if len(starts) else offset


def _describe(stream: Stream) -> str:
    """A changed middle of a file shows by its size, if at all."""
    first = stream.encoder.encode(list(itertools.islice(stream.shards[0].records(), 16)))
    digest = hashlib.sha256(str([shard.size for shard in stream.shards]).encode())
    for each in first:
        digest.update(each.ids.astype("<u4").tobytes())
        digest.update(b"" if each.trained is None else each.trained.tobytes())
    whole = {None: "", True: ", whole", False: ", cut"}[stream.whole_documents]
    whole += f", {stream.too_long}" if stream.too_long else ""
    return (
        f"a stream of {len(stream.shards)} shards of {digest.hexdigest()[:16]}, {stream.readers} "
        f"readers, a buffer of {stream.shuffle_buffer}{', packed' * stream.packing}{whole}"
    )
