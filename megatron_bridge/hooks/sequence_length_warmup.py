"""A hook that trains on short sequences first (sequence length warm-up, Li et al., 2022)."""

import itertools
import logging
from collections.abc import Iterable

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.transformers_model import TransformersModelConfig
from megatron_bridge.config.units import Count, Interval, PositiveCount
from megatron_bridge.core import events
from megatron_bridge.core.batch import Batch
from megatron_bridge.core.hook import Hook

_log = logging.getLogger(__name__)


class SequenceLengthWarmup(Hook):
    """Grow the length of the training sequences linearly, up to `model.seq_length`.

    The model learns what it would from shorter rows. The rows keep their shape, so a step needs as
    much memory and as many matrix products as a full one. Evaluations are at full length.
    """

    needs_every_step = True

    duration: Interval
    """How long the length grows: in steps, samples or tokens."""
    start: PositiveCount = 8
    """The length in the first step."""
    multiple_of: PositiveCount = 8
    """The length grows by this many tokens at a time."""
    delay: Count = 0
    """Stay at `start` for this long, in the unit of `duration`. A branch counts on from its trunk,
    so give it the point at which it branched."""
    truncate: bool = False
    """Train only on the start of each row. By default a row is split into sequences that do not
    attend to each other, so that no token is lost."""

    _length: int | None = None
    """In the current step. None at full length."""

    def recipe_problems(self, recipe: Recipe) -> Iterable[str]:
        if self.duration.unit not in ("steps", "samples", "tokens"):
            yield f"give the duration in steps, samples or tokens, not in {self.duration.unit}."
        if recipe.model.is_encoder or not recipe.model.reads_tokens:
            yield "it needs a causal language model. Remove the hook."
        if isinstance(recipe.model, TransformersModelConfig) and not self.truncate:
            yield "transformers' own module takes no document_lengths. Set truncate to true."
        if recipe.data.pairs:
            yield "a preference pair must stay whole. Remove the hook."

    def length_at(self, fraction: float, seq_length: int) -> int:
        """The length once `fraction` of the warm-up has passed, which is at least 0 and below 1."""
        grown = round(fraction * (seq_length - self.start))
        return self.start + grown // self.multiple_of * self.multiple_of

    def on_train_start(self, event: events.TrainStart) -> None:
        seq_length = event.run.recipe.model.seq_length
        if self.start >= seq_length and event.run.ranks.is_main:
            _log.warning(
                "The sequence length warm-up does nothing. Set its start below %d.", seq_length
            )

    def on_step_start(self, event: events.StepStart) -> None:
        run, rows = event.run, len(event.sample_ids)
        seq_length, progress = run.recipe.model.seq_length, run.progress
        before = {  # `progress` counts this step already
            "steps": event.step - 1,
            "samples": progress.samples - rows,
            "tokens": progress.tokens - rows * seq_length,
        }
        fraction = max(0, before[self.duration.unit] - self.delay) / self.duration.amount
        length = self.length_at(fraction, seq_length) if fraction < 1 else seq_length
        self._length = length if length < seq_length else None
        if run.ranks.is_main:
            run.log("seq_length", self._length or seq_length)

    def on_batch_ready(self, event: events.BatchReady) -> None:
        if not event.training or self._length is None:
            return
        if self.truncate:  # attention is causal, so the masked tokens affect no other
            event.batch.loss_mask[:, self._length :] = 0
        else:
            _split_rows(event.batch, self._length)


def _split_rows(batch: Batch, length: int) -> None:
    """End a document every `length` tokens, and wherever one ends already."""
    import torch

    rows, seq_length = batch.tokens.shape
    cuts = {*range(0, seq_length, length), seq_length}
    packed = batch.document_lengths
    documents = []
    for row in [[]] * rows if packed is None else packed.tolist():
        edges = sorted(cuts.union(itertools.accumulate(row)))
        documents.append(torch.tensor(edges, device="cpu").diff())
    batch["document_lengths"] = torch.nn.utils.rnn.pad_sequence(documents, batch_first=True)
    since_cut = torch.arange(seq_length, device=batch.position_ids.device) % length
    batch["position_ids"] = torch.minimum(batch.position_ids, since_cut)
