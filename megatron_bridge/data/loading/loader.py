"""The data loader: this rank's microbatches for each step, prefetched on a thread."""

import itertools
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from megatron_bridge.core.batch import Batch
from megatron_bridge.core.run import Ranks
from megatron_bridge.data.loading.collator import Collator
from megatron_bridge.data.loading.feed import Feed, Rows, read_rows
from megatron_bridge.data.loading.run_order import RunOrder
from megatron_bridge.data.order import Skipped
from megatron_bridge.data.sampling.sampler import Draw
from megatron_bridge.data.workers import BackgroundThread

# Two such reads are in memory at most, at 28 bytes a token.
_TOKENS_PER_READ = 1 << 22


@dataclass
class _Step:
    samples: int
    """The number of samples that the run has consumed before this step."""
    count: int
    rows_per_rank: int
    draw: Draw = field(init=False)
    mine: Draw = field(init=False)
    drawn: Future[None] = field(init=False)
    read: Future[None] = field(init=False)
    rows: Rows | None = None
    batches: list[Batch] | None = None
    """Collated ahead of time, unless a row has to be read on the main thread."""


@dataclass
class Loader:
    """Data-parallel ranks take consecutive slices of each global batch."""

    feed: Feed
    collator: Collator
    ranks: Ranks
    batch_size: Callable[[int], int]
    fewest_microbatches: int
    prefetch: int

    def __post_init__(self) -> None:
        self._background = BackgroundThread()
        self._ahead: deque[_Step] = deque()
        self._skipped: Skipped = []
        self._order = self.feed.order
        self._steps_per_read = 1

    def draw(self, samples: int, total_samples: int, skipped: Skipped) -> Draw:
        """Begin the step that follows `samples` samples."""
        is_stale = self._skipped != skipped or self._order is not self.feed.order
        if is_stale or not self._ahead or self._ahead[0].samples != samples:
            for step in self._ahead:
                step.read.cancel()
            self._ahead.clear()
            self._skipped, self._order = list(skipped), self.feed.order
            self._steps_per_read = 1
            self._plan(samples, samples + 1)
        if self.prefetch and len(self._ahead) <= self._steps_per_read:
            last = self._ahead[-1]
            # Reads start small, so that the first step need not wait for many.
            length = self.collator.seq_length * self.collator.rows_per_sample
            room = _TOKENS_PER_READ // (last.rows_per_rank * length)
            self._steps_per_read = max(1, min(2 * self._steps_per_read, self.prefetch, room))
            self._plan(last.samples + last.count, total_samples)
        self._ahead[0].drawn.result()
        return self._ahead[0].draw

    def load(self) -> list[Batch]:
        """The microbatches of the step that was drawn. With a stream, a collective."""
        step = self._ahead.popleft()
        streamed = self.feed.consume(step.draw)[self.ranks.dp_rank * step.rows_per_rank :]
        if self.prefetch:
            step.read.result()
        else:
            self._read([step])
        if step.batches is None:
            late = read_rows(self.feed.parts, step.mine, in_background=False)
            choices = itertools.zip_longest(step.rows or (), late, streamed[: len(late)])
            step.batches = self.collator.collate(step.mine, [a or b or c for a, b, c in choices])
        return self.collator.to_device(step.batches)

    def close(self) -> None:
        self._background.close()

    def _plan(self, samples: int, total_samples: int) -> None:
        steps: list[_Step] = []
        size = self.collator.micro_batch_size
        while samples < total_samples and len(steps) < self._steps_per_read:
            count = self.batch_size(samples)
            # A run resumed on another number of ranks keeps its batch size, and pads the rest.
            rows = size * max(-(-count // (size * self.ranks.dp_size)), self.fewest_microbatches)
            steps.append(_Step(samples, count, rows))
            samples += count
        if steps:
            drawn = read = self._background.submit(self._draw, steps, self._order, self._skipped)
            if self.prefetch:
                read = self._background.submit(self._read, steps)
            for step in steps:
                step.drawn, step.read = drawn, read
        self._ahead += steps

    def _draw(self, steps: list[_Step], order: RunOrder, skipped: Skipped) -> None:
        for step in steps:
            step.draw = order.draw(step.samples, step.count, skipped)
            step.mine = step.draw.rows(self.ranks.dp_rank * step.rows_per_rank, step.rows_per_rank)

    def _read(self, steps: list[_Step]) -> None:
        draw = Draw.join([step.mine for step in steps])
        rows = iter(read_rows(self.feed.parts, draw, in_background=True))
        for step in steps:
            mine = list(itertools.islice(rows, len(step.mine.sources)))
            if sum(row is not None for row in mine) == (step.mine.sources >= 0).sum():
                step.batches = self.collator.collate(step.mine, mine)
            else:
                step.rows = mine
