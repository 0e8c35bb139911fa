"""Reads the fingerprints that `DatasetBuilder` writes, to recognise a checkpoint's sources."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import get_args

from megatron_bridge.config.sections.data import DataConfig, TooLong
from megatron_bridge.config.sections.sources import source_names
from megatron_bridge.data.sampling.streams import Stream


@dataclass(frozen=True)
class KnownSource:
    """A training source, by what a checkpoint records of it."""

    name: str
    fingerprint: str
    seq_length: int

    @property
    def is_stream(self) -> bool:
        return self.fingerprint.startswith("a stream")

    @property
    def has_items(self) -> bool:
        """Whether it is a Python dataset of samples, of which only the length is known."""
        return self.fingerprint.startswith("items")

    @property
    def data(self) -> str:
        """Identifies the data, however it is split, cut into samples and shuffled."""
        digest = re.search(r"of ([0-9a-f]{16})\b", self.fingerprint)
        return f"{self.is_stream} {digest[1]}" if digest else f"{self.name} {self._range[2]}"

    @property
    def size(self) -> int:
        """The number of samples, unless it is a stream."""
        if counted := re.search(r"in (\d+) samples", self.fingerprint):
            return int(counted[1])
        start, stop = map(int, self._range[:2])
        if self.has_items:
            return stop - start
        untrained = re.search(r"less (\d+) untrained", self.fingerprint)
        return (stop - start - 1) // self.seq_length - (int(untrained[1]) if untrained else 0)

    def has_samples_of(self, other: "KnownSource") -> bool:
        is_cut_alike = self.has_items or self.seq_length == other.seq_length
        return self.fingerprint == other.fingerprint and is_cut_alike

    def has_documents_of(self, other: "KnownSource") -> bool:
        """Whether each sample is one document or pair, and the same one in both."""
        own, others = (
            [each for each in source._traits if each not in ("truncate", "drop")]
            for source in (self, other)
        )
        is_whole = any(re.fullmatch(r"(whole )?in \d+ samples", each) for each in own)
        return own == others and is_whole and not {"packed", "divide"} & set(own)

    def has_blocks_of(self, other: "KnownSource") -> bool:
        """Whether two streams have the same shards, readers and shuffle buffer."""
        return self._traits[:3] == other._traits[:3]

    def as_it_was_cut(self, stream: Stream) -> Stream:
        """`stream`, with the rules that cut this source into samples."""
        traits = self._traits
        too_long = next((each for each in get_args(TooLong) if each in traits), None)
        rules = stream.rules._replace(
            seq_length=self.seq_length, packing="packed" in traits, too_long=too_long
        )
        whole = True if "whole" in traits else False if "cut" in traits else None
        return replace(stream, rules=rules, whole_documents=whole)

    @property
    def _traits(self) -> list[str]:
        return self.fingerprint.split(", ")

    @property
    def _range(self) -> list[str]:
        """The start, the stop and the whole of `tokens 0 to 9 of …`."""
        return self._traits[0].split()[1::2]


def known_sources(config: DataConfig, fingerprints: str, seq_length: int) -> list[KnownSource]:
    named = zip(source_names(config.train), fingerprints.split("; "), strict=True)
    return [KnownSource(name, fingerprint, seq_length) for name, fingerprint in named]


def match_sources(
    before: Sequence[KnownSource], now: Sequence[KnownSource], branching: bool
) -> list[int | None]:
    """For each source of `now`, its index in `before`. Names decide among equal fingerprints."""
    likenesses: list[Callable[[KnownSource], Hashable]] = [lambda s: (s.fingerprint, s.name)]
    if branching:  # `data` tells Python datasets of one length apart by their names
        likenesses += [lambda s: (s.fingerprint, s.data), lambda s: (s.data, s.name)]
    likenesses.append(lambda s: s.data if branching else s.fingerprint)
    matches: list[int | None] = [None] * len(now)
    for likeness in likenesses:
        free = defaultdict[Hashable, list[int]](list)
        for index in sorted(set(range(len(before))) - set(matches), reverse=True):
            free[likeness(before[index])].append(index)
        for index, source in enumerate(now):
            if matches[index] is None and (alike := free.get(likeness(source))):
                matches[index] = alike.pop()
    return matches
