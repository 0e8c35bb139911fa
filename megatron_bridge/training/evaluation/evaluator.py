"""Evaluation, in which every sample counts exactly once in any layout."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from types import MappingProxyType

import torch

from megatron_bridge.config.sections.base import Split
from megatron_bridge.core import events
from megatron_bridge.core.batch import Batch
from megatron_bridge.core.names import metric_prefix
from megatron_bridge.core.parameter_state import LIVE
from megatron_bridge.data.loading.feed import read_rows
from megatron_bridge.data.order import spread_evenly
from megatron_bridge.data.sampling.sampler import Draw
from megatron_bridge.engine.model.predictions import predictions_of
from megatron_bridge.engine.pipeline import Passes, PassInfo
from megatron_bridge.losses.terms import weights_at
from megatron_bridge.training.agreement import Evaluate
from megatron_bridge.training.objective import MicrobatchLoss
from megatron_bridge.training.run import RunState

# A schedule's bookkeeping grows with the square of its microbatches, so a split goes in rounds.
_MICROBATCHES_PER_ROUND = 64


def evaluate_requested(run: RunState) -> Iterator[dict[str, float]]:
    """Carry out the agreed requests, a split at a time, and yield each one's metrics. A collective.

    Requests for the same split and weights merge into the largest, so none can repeat forever.
    """
    done: dict[tuple[Split, str], int] = {}

    def is_new(request: Evaluate) -> bool:
        return request.samples > done.get((request.split, request.weights), 0)

    for_later: list[Evaluate] = []
    while pending := list(filter(is_new, for_later + run.agreement.take(Evaluate))):
        split, prefix = pending[0].split, metric_prefix(pending[0].split)
        run.bus.wake_all()
        with run.bus.phase("evaluation"):
            with run.logbook.prefixed(prefix):
                samples = max(each.samples for each in pending if each.split == split)
                run.bus.emit(events.EvalStart, split=split, samples=samples)
            run.agreement.exchange()  # in EvalStart a hook may ask for other weights as well
            pending += run.agreement.take(Evaluate)
            for_later = [each for each in pending if each.split != split]
            for request in sorted(pending, key=lambda each: (each.weights != LIVE, -each.samples)):
                if request.split == split and is_new(request):
                    done[split, request.weights] = request.samples
                    _run_through(run, request)
        run.agreement.exchange()
        metrics = run.agreement.take_metrics(prefix)
        run.bus.emit(events.EvalEnd, split=split, metrics=MappingProxyType(metrics))
        yield metrics


def _run_through(run: RunState, request: Evaluate) -> None:
    prefix, passes = metric_prefix(request.split, request.weights), _EvaluationPasses(run, request)
    weights: AbstractContextManager[None] = nullcontext()
    if request.weights != LIVE:
        weights = run.engine.states[request.weights].standing_in()
    with run.engine.quantization.evaluating(), weights, run.logbook.prefixed(prefix):
        for microbatches in _rounds(run, request):
            run.engine.pipeline.evaluate(iter(microbatches), len(microbatches), passes)


def _rounds(run: RunState, request: Evaluate) -> Iterator[list[Batch]]:
    """A short microbatch would crash a pipeline, so masked rows fill the last round."""
    world, parts = run.world, run.plan.corpus.splits[request.split]
    sizes = [part.size or 0 for part in parts]
    size, fewest = run.recipe.train.micro_batch_size, run.engine.pipeline.fewest_microbatches
    across_ranks, start = size * world.ranks.dp_size, 0
    while start < request.samples:
        remaining = -((start - request.samples) // across_ranks)
        stop = start + across_ranks * max(fewest, min(remaining, _MICROBATCHES_PER_ROUND))
        ids = spread_evenly(start, stop, request.samples, sum(sizes))
        mine = Draw.of_ids(ids.reshape(world.ranks.dp_size, -1)[world.ranks.dp_rank], sizes)
        yield run.collator.to_device(run.collator.collate(mine, read_rows(parts, mine)))
        start = stop


class _EvaluationPasses(Passes):
    def __init__(self, run: RunState, request: Evaluate) -> None:
        self._run, self._request = run, request
        self._loss_weights = weights_at(run.plan.loss, run.progress)

    def forward(
        self, model: Callable[[Batch], torch.Tensor], batch: Batch, place: PassInfo
    ) -> torch.Tensor:
        hidden = model(batch)
        self._run.bus.activity.ticks += 1
        if not place.ends_model:
            return hidden
        predictions = predictions_of(self._run.engine.model, hidden, batch)
        loss = MicrobatchLoss(self._run.plan.loss, self._loss_weights, predictions)
        self._run.bus.emit(
            events.EvalBatchEnd,
            split=self._request.split,
            weights=self._request.weights,
            batch=batch,
            token_losses=loss.token_losses,
            _predictions=predictions,
        )
        total, count = loss.finish(self._run.logbook)[0], batch.loss_mask.sum()
        self._run.logbook.add("loss", total / count, "mean", count)
        return total
