"""A run's splits, cut into samples."""

import itertools
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatron_bridge.config.errors import InputError, RecipeError
from megatron_bridge.config.sections import DataConfig, Split
from megatron_bridge.data.cache import Tokens, cached_tokens, default_cache_dir
from megatron_bridge.data.order import PADDING, Ids
from megatron_bridge.data.tokenizers import load_tokenizer


@dataclass(frozen=True)
class Samples:
    """Sample `i` is the `seq_length` tokens from `i * seq_length` on, each with its successor."""

    tokens: NDArray[np.unsignedinteger[Any]]
    seq_length: int

    def __len__(self) -> int:
        return max(0, len(self.tokens) - 1) // self.seq_length

    def read(self, ids: Ids) -> dict[str, NDArray[Any]]:
        """The fields of a `Batch`. Padding repeats sample 0 under a mask of zeros."""
        real = ids != PADDING
        positions = np.arange(self.seq_length + 1)
        windows = self.tokens[(ids * real * self.seq_length)[:, None] + positions]
        return {
            "tokens": windows[:, :-1].astype(np.int64),
            "labels": windows[:, 1:].astype(np.int64),
            "loss_mask": np.repeat(real[:, None], self.seq_length, axis=1).astype(np.float32),
            "position_ids": np.tile(positions[:-1], (len(ids), 1)),
            "sample_ids": ids.copy(),
        }


@dataclass(frozen=True)
class Corpus:
    splits: dict[Split, Samples]
    vocab_size: int
    tokenizer: str
    """Its fingerprint."""
    fingerprints: dict[Split, str]
    """Of each split's tokens, wherever its file now lies."""


def open_corpus(config: DataConfig, seq_length: int) -> Corpus:
    """Tokenise what is not cached yet, and check that every split holds a sample."""
    tokenizer = load_tokenizer(config.tokenizer)
    cache_dir = config.cache_dir or default_cache_dir()
    splits: dict[Split, Samples] = {}
    fingerprints: dict[Split, str] = {}
    problems = []
    for name, source in config.sources.items():
        try:
            tokens = cached_tokens(source, tokenizer, config.text_field, cache_dir)
        except InputError as error:
            problems.append(f"data.{name}: {error}")
            continue
        parts = _cut(tokens, config.shares) if name == "train" else {name: (0, len(tokens.ids))}
        for split, (start, stop) in parts.items():
            ids = tokens.ids[start:stop]
            fingerprints[split] = f"tokens {start} to {stop} of {tokens.digest[:16]}"
            splits[split] = Samples(ids, seq_length)
            if not splits[split]:
                share = f"the {split} share (data.split) of " if len(parts) > 1 else ""
                problems.append(
                    f"data.{name}: {share}{source} has {len(ids)} tokens, but one sample takes "
                    f"{seq_length + 1}. Give more text, or lower model.seq_length."
                )
    if problems:
        raise RecipeError(*problems)
    return Corpus(splits, tokenizer.vocab_size, tokenizer.fingerprint, fingerprints)


def _cut(tokens: Tokens, shares: dict[Split, float]) -> dict[Split, tuple[int, int]]:
    totals = list(itertools.accumulate(Fraction(str(share)) for share in shares.values()))
    ends = [len(tokens.ids) * total // totals[-1] for total in totals]
    return dict(zip(shares, itertools.pairwise([0, *ends]), strict=True))
