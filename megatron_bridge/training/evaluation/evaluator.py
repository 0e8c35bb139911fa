"""Evaluation, in which every sample counts exactly once in any layout."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from types import MappingProxyType

import torch

from megatron_bridge.config.sections.base import Split
from megatron_bridge.core import events
from megatron_bridge.core.batch import Batch
from megatron_bridge.core.bus import Bus
from megatron_bridge.core.names import metric_prefix
from megatron_bridge.core.parameter_state import LIVE
from megatron_bridge.data.loading.collator import Collator
from megatron_bridge.data.loading.feed import read_rows
from megatron_bridge.data.order import spread_evenly
from megatron_bridge.data.sampling.sampler import Draw
from megatron_bridge.engine.engine import Engine
from megatron_bridge.engine.model.model import Model
from megatron_bridge.engine.model.predictions import predictions_of
from megatron_bridge.engine.pipeline import Passes, PassInfo
from megatron_bridge.losses import Loss
from megatron_bridge.losses.terms import weights_at
from megatron_bridge.planning.plan import Plan
from megatron_bridge.training.agreement.exchange import Agreement
from megatron_bridge.training.agreement.metrics import MetricBuffer
from megatron_bridge.training.agreement.requests import Evaluate
from megatron_bridge.training.passes.batch_edits import BatchEditor
from megatron_bridge.training.passes.objective import MicrobatchLoss
from megatron_bridge.training.state.progress import RunProgress

# A schedule's bookkeeping grows with the square of its microbatches, so a split goes in rounds.
_MICROBATCHES_PER_ROUND = 64
# The checksum of the edits in `BatchReady` travels with the metrics, and is never published.
_EDITS = "\0edits"


@dataclass(frozen=True)
class Evaluator:
    plan: Plan
    engine: Engine
    collator: Collator
    progress: RunProgress
    agreement: Agreement
    bus: Bus

    def evaluate_requested(self) -> Iterator[dict[str, float]]:
        """Run the agreed evaluations, and yield the metrics of each split. A collective.

        Requests for the same split and weights merge into the largest, so none can repeat forever.
        """
        agreement, bus = self.agreement, self.bus
        done: dict[tuple[Split, str], int] = {}

        def is_new(request: Evaluate) -> bool:
            return request.samples > done.get((request.split, request.weights), 0)

        for_later: list[Evaluate] = []
        while pending := list(filter(is_new, for_later + agreement.take(Evaluate))):
            split, prefix = pending[0].split, metric_prefix(pending[0].split)
            asked_in = {each.event for each in pending if each.split == split}
            due_to_stop = asked_in == {"LastStep"} and not self.progress.is_over
            bus.unpause_all()
            with bus.phase("evaluation"):
                with agreement.logged.prefixed(prefix):
                    samples = max(each.samples for each in pending if each.split == split)
                    bus.emit(events.EvalStart, split=split, samples=samples)
                agreement.exchange()  # in EvalStart a hook may ask for other weights as well
                pending += agreement.take(Evaluate)
                for_later = [each for each in pending if each.split != split]
                pending.sort(key=lambda each: (each.weights != LIVE, -each.samples))
                for request in pending:
                    if request.split == split and is_new(request):
                        done[split, request.weights] = request.samples
                        self._evaluate(request)
            agreement.exchange()
            if (edits := agreement.tallies.pop(_EDITS, None)) and edits.value:
                raise self._editor.unequal_edits()
            metrics = agreement.take_metrics(prefix)
            shown = MappingProxyType(metrics)
            bus.emit(events.EvalEnd, split=split, metrics=shown, due_to_stop=due_to_stop)
            yield metrics

    def _evaluate(self, request: Evaluate) -> None:
        engine, loss, metrics = self.engine, self.plan.loss, self.agreement.logged
        loss_weights = weights_at(loss, self.progress.now)
        passes = _EvaluationPasses(request, engine.model, loss, loss_weights, metrics, self.bus)
        is_live = request.weights == LIVE
        weights = nullcontext() if is_live else engine.states[request.weights].as_weights()
        prefix = metric_prefix(request.split, request.weights)
        step, checksums = self.progress.now.step, []
        with engine.quantization.evaluating(), weights, metrics.prefixed(prefix):
            for place, batches in self._rounds(request):
                checksums.append(
                    self._editor.edit(batches, place, step, request.split, training=False)
                )
                engine.pipeline.evaluate(iter(batches), len(batches), passes)
        if checksum := sum(checksums):
            metrics.add(_EDITS, checksum, "sum", 1.0)

    @property
    def _editor(self) -> BatchEditor:
        return BatchEditor(self.plan, self.engine, self.bus)

    def _rounds(self, request: Evaluate) -> Iterator[tuple[int, list[Batch]]]:
        """This rank's microbatches in each round, after the index of the first among all ranks'.

        A short microbatch would crash a pipeline, so masked rows fill the last round.
        """
        ranks, parts = self.engine.world.ranks, self.plan.corpus.splits[request.split]
        sizes = [part.size or 0 for part in parts]
        fewest = self.engine.pipeline.fewest_microbatches
        size = self.plan.recipe.train.micro_batch_size
        across_ranks = size * ranks.dp_size
        start = 0
        while start < request.samples:
            remaining = math.ceil((request.samples - start) / across_ranks)
            stop = start + across_ranks * max(fewest, min(remaining, _MICROBATCHES_PER_ROUND))
            ids = spread_evenly(start, stop, request.samples, sum(sizes))
            mine = Draw.of_ids(ids.reshape(ranks.dp_size, -1)[ranks.dp_rank], sizes)
            batches = self.collator.to_device(self.collator.collate(mine, read_rows(parts, mine)))
            yield start // size + ranks.dp_rank * len(batches), batches
            start = stop


@dataclass
class _EvaluationPasses(Passes):
    request: Evaluate
    model: Model
    loss: Loss
    loss_weights: dict[str, float]
    metrics: MetricBuffer
    bus: Bus

    def forward(
        self, model: Callable[[Batch], torch.Tensor], batch: Batch, place: PassInfo
    ) -> torch.Tensor:
        hidden = model(batch)
        self.bus.activity.ticks += 1
        if not place.ends_model:
            return hidden
        predictions = predictions_of(self.model, hidden, batch)
        loss = MicrobatchLoss(self.loss, self.loss_weights, predictions)
        self.bus.emit(
            events.EvalBatchEnd,
            split=self.request.split,
            weights=self.request.weights,
            batch=batch,
            token_losses=loss.token_losses,
            _predictions=predictions,
        )
        total, count = loss.finish(self.metrics)[0], batch.loss_mask.sum()
        self.metrics.add("loss", total / count, "mean", count)
        return total
