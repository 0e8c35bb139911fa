"""Converts between samples and tokens in a run whose trunks had another `seq_length`."""

from dataclasses import dataclass

EarlierLengths = tuple[tuple[int, int], ...]
"""For each earlier length, oldest first: the samples up to its end, and the tokens in each."""


@dataclass(frozen=True)
class SampleLengths:
    earlier: EarlierLengths
    now: int

    @property
    def first(self) -> int:
        return self.earlier[0][1] if self.earlier else self.now

    def tokens_in(self, samples: float) -> float:
        """The tokens in the run's first `samples` samples."""
        start, tokens = 0, 0
        for end, length in self.earlier:
            if samples <= end:
                return tokens + (samples - start) * length
            start, tokens = end, tokens + (end - start) * length
        return tokens + (samples - start) * self.now

    def samples_in(self, tokens: float) -> float:
        """The inverse of `tokens_in`."""
        start = 0
        for end, length in self.earlier:
            if tokens <= (end - start) * length:
                return start + tokens / length
            start, tokens = end, tokens - (end - start) * length
        return start + tokens / self.now
