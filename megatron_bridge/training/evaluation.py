"""Evaluation, in which every sample counts exactly once in any layout."""

import functools
from collections.abc import Callable, Iterator
from types import MappingProxyType

import torch

from megatron_bridge.config.sections import Split
from megatron_bridge.core import events
from megatron_bridge.core.batch import Batch
from megatron_bridge.data.batches import load_microbatches
from megatron_bridge.data.order import spread_evenly
from megatron_bridge.engine.cross_entropy import masked_sum
from megatron_bridge.engine.pipeline import Passes, Place
from megatron_bridge.training.agreement import Evaluate
from megatron_bridge.training.run import RunState

_PREFIXES = {"train": "train/", "valid": "val/", "test": "test/"}
# A schedule's bookkeeping grows with the square of its microbatches, so a split goes in rounds.
_MICROBATCHES_PER_ROUND = 64


def evaluate(run: RunState, request: Evaluate) -> dict[str, float]:
    """A collective."""
    prefix, passes = _PREFIXES[request.split], _EvaluationPasses(run, request.split)
    with run.bus.phase("evaluation"), run.logbook.prefixed(prefix):
        run.bus.emit(events.EvalStart, split=request.split)
        for microbatches in _rounds(run, request):
            run.engine.pipeline.evaluate(iter(microbatches), len(microbatches), passes)
    run.agreement.exchange()
    metrics = run.agreement.take_metrics(prefix)
    run.bus.emit(events.EvalEnd, split=request.split, metrics=MappingProxyType(metrics))
    return metrics


def _rounds(run: RunState, request: Evaluate) -> Iterator[list[Batch]]:
    """A short microbatch would crash a pipeline, so masked rows fill the last round."""
    world, samples = run.world, run.plan.corpus.splits[request.split]
    size, fewest = run.recipe.train.micro_batch_size, run.engine.pipeline.fewest_microbatches
    across_ranks, start = size * world.ranks.dp_size, 0
    while start < request.samples:
        remaining = -((start - request.samples) // across_ranks)
        stop = start + across_ranks * max(fewest, min(remaining, _MICROBATCHES_PER_ROUND))
        ids = spread_evenly(start, stop, request.samples, len(samples))
        yield load_microbatches(samples, ids, size, world.ranks, world.device)
        start = stop


class _EvaluationPasses(Passes):
    def __init__(self, run: RunState, split: Split) -> None:
        self._run, self._split = run, split

    def forward(
        self, model: Callable[[Batch], torch.Tensor], batch: Batch, place: Place
    ) -> torch.Tensor:
        hidden = model(batch)
        if not place.ends_model:
            return hidden
        layer = self._run.engine.model.output_layer()
        token_losses, logsumexp = layer.token_losses(hidden, batch.labels)
        self._run.bus.emit(
            events.EvalBatchEnd,
            split=self._split,
            batch=batch,
            token_losses=token_losses,
            logsumexp=logsumexp,
            _logits=functools.cache(lambda: layer.logits(hidden)),
        )
        total, count = masked_sum(token_losses, batch.loss_mask), batch.loss_mask.sum()
        self._run.logbook.add("loss", total / count, "mean", count)
        return total
