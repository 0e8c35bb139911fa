"""Opens all of a recipe's sources, as the train, validation and test splits of a run."""

import functools
import hashlib
import itertools
from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.base import Split
from megatron_bridge.config.sections.sources import source_names
from megatron_bridge.core.progress import Source
from megatron_bridge.data import formats
from megatron_bridge.data.cache import Cache, CacheWriteError
from megatron_bridge.data.sampling.blend import Blend, make_blend
from megatron_bridge.data.sampling.mlm_masking import MLMMasking
from megatron_bridge.data.sampling.samples import Sample, SampleSet
from megatron_bridge.data.sources.checks import source_problems
from megatron_bridge.data.sources.dataset_builder import DatasetBuilder, SourceSplit
from megatron_bridge.data.sources.released import KEPT, ReleasedLoader
from megatron_bridge.data.sources.source_loader import SourceLoader
from megatron_bridge.data.stores.base import TokenStore
from megatron_bridge.data.tokenizers import Tokenizer, load_tokenizer
from megatron_bridge.data.workers import usable_cores
from megatron_bridge.errors import InputError, RecipeError

# A limit on the default, because all the ranks of a node may be tokenising at the same time.
_MAX_DEFAULT_WORKERS = 16


@dataclass(frozen=True)
class Corpus:
    splits: dict[Split, tuple[SourceSplit, ...]]
    blend: Blend
    tokenizer: Tokenizer
    vocab_size: int
    """The model's vocabulary size, which may exceed the tokenizer's."""
    seq_length: int
    shuffle_window: int | None
    notes: list[str]
    """Warnings to show the user once."""
    cache: Cache
    record_rules: dict[Split, int]
    masking: MLMMasking | None = None

    def size(self, split: Split) -> int | None:
        """The number of samples, or None if the split has a stream."""
        sizes = [part.size for part in self.splits[split]]
        return None if None in sizes else sum(size for size in sizes if size)

    @property
    def fingerprints(self) -> dict[Split, str]:
        fingerprints = {}
        for split, parts in self.splits.items():
            is_windowed = split == "train" and self.shuffle_window
            suffix = f", shuffled by {self.shuffle_window}" if is_windowed else ""
            fingerprints[split] = "; ".join(part.fingerprint + suffix for part in parts)
        return fingerprints

    @property
    def cache_digest(self) -> str:
        """Equal on two nodes if they read the same tokens, whichever of them built its cache."""
        digests = " ".join(store.full_digest for store in self._stores())
        return hashlib.sha256(digests.encode()).hexdigest()

    def check(self) -> None:
        """Read everything: rebuild what is damaged in the cache, and raise at a bad token id."""
        self.cache.check()
        for store in self._stores():
            store.check_ids()

    def first_sample(self) -> Sample | None:
        """The first sample of a Python dataset, if any, which shows the fields that a batch has."""
        for part in itertools.chain(*self.splits.values()):
            if isinstance(part.content, SampleSet) and part.store is None:
                return part.content.read(*np.zeros((2, 1), np.int64))[0]
        return None

    @contextmanager
    def read_by_workers(self, count: int) -> Iterator[None]:
        """Enter this before there are threads or a CUDA context, which forks cannot inherit."""
        with ExitStack() as stack:
            for part in itertools.chain(*self.splits.values()):
                if count and isinstance(part.content, SampleSet):
                    stack.enter_context(part.content.read_by_workers(count))
            yield

    def _stores(self) -> list[TokenStore]:
        parts = itertools.chain(*self.splits.values())
        return list(dict.fromkeys(part.store for part in parts if part.store))


def open_corpus(
    recipe: Recipe,
    datasets: Mapping[str, Any] | None = None,
    workers: int | None = None,
    released: Container[Split] = (),
) -> Corpus:
    """Tokenise what is not cached yet, and check that every source holds a sample.

    The sources that are listed under the `released` splits are read as the first release did.
    """
    config = recipe.data
    datasets = datasets or {}
    # Files are listed before any is tokenised, and only once: a folder may hold a million files.
    find_files = functools.cache(formats.find_files)
    if problems := list(source_problems(config, datasets, find_files)):
        raise RecipeError(*problems)
    tokenizer = load_tokenizer(config.tokenizer, config.tokenizer_revision)
    vocab_size = recipe.model.vocabulary_for(tokenizer.vocab_size)
    if vocab_size < tokenizer.vocab_size:
        raise RecipeError(
            f"model.vocab_size: {vocab_size} is less than the tokenizer's "
            f"{tokenizer.vocab_size}. Raise it, or remove it."
        )
    masking = MLMMasking.of(recipe, tokenizer, vocab_size) if recipe.model.is_encoder else None
    workers = workers or min(usable_cores(), _MAX_DEFAULT_WORKERS)
    cache = Cache(config.cache_dir)
    notes = _vocabulary_notes(recipe, vocab_size)
    with cache.preparing():
        kinds = {s: ReleasedLoader if s in released else SourceLoader for s in config.sources}
        given = recipe, tokenizer, cache, find_files, datasets, workers
        loaders = {kind: kind(*given) for kind in dict.fromkeys(kinds.values())}
        splits = _open_splits({split: loaders[kind] for split, kind in kinds.items()}, notes)
    notes += [note for loader in loaders.values() for note in loader.notes()]
    rules = {split: kinds.get(split, kinds["train"]).record_rules for split in splits}
    sizes = [Source(name=part.name, size=part.size) for part in splits["train"]]
    blend = make_blend(config, sizes, list(recipe.train.batch_sizes.values()), notes)
    window, notes = config.shuffle_window, list(dict.fromkeys(notes))
    length = recipe.model.seq_length
    return Corpus(
        splits, blend, tokenizer, vocab_size, length, window, notes, cache, rules, masking
    )


def _vocabulary_notes(recipe: Recipe, vocab_size: int) -> list[str]:
    model, before = recipe.model, recipe.model.pretrained_vocab_size
    if before is None or vocab_size <= before or not model.load_weights:
        return []
    return [
        f"The embedding of {model.pretrained} grows from {before:,} to {vocab_size:,} rows, for "
        "added tokens. A new row starts as the mean of the others, and learns only if the "
        "embedding is not frozen."
    ]


def _open_splits(
    loaders: Mapping[Split, SourceLoader], notes: list[str]
) -> dict[Split, tuple[SourceSplit, ...]]:
    config = loaders["train"].recipe.data
    splits: dict[Split, list[SourceSplit]] = {}
    problems = []
    for named, sources in config.sources.items():
        for index, (source, name) in enumerate(zip(sources, source_names(sources), strict=True)):
            builder = DatasetBuilder(loaders[named], named, source, name)
            try:
                for split, part in builder.parts():
                    splits.setdefault(split, []).append(part)
            except InputError as error:
                problems.append(f"{config.key_of(named, index)}: {error}")
                if isinstance(error, CacheWriteError):  # every other source would say the same
                    raise RecipeError(*problems) from None
            notes += builder.notes
    if problems:
        if any(isinstance(loader, ReleasedLoader) for loader in loaders.values()):
            problems[-1] += f" {KEPT}"
        raise RecipeError(*problems)
    return {split: tuple(parts) for split, parts in splits.items()}
