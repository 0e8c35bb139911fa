"""A training microbatch's forward and backward pass on a chunk: events, seeds and loss."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Literal

import torch

from megatron_bridge.core import events
from megatron_bridge.core.batch import Batch
from megatron_bridge.core.bus import Bus
from megatron_bridge.engine.engine import Engine
from megatron_bridge.engine.model.predictions import predictions_of
from megatron_bridge.engine.pipeline import Passes, PassInfo
from megatron_bridge.errors import InputError
from megatron_bridge.planning.plan import Plan
from megatron_bridge.seeds import derive_seed
from megatron_bridge.training.metrics import MetricBuffer
from megatron_bridge.training.passes.module_outputs import ModuleWatcher
from megatron_bridge.training.passes.objective import AuxiliaryLosses, MicrobatchLoss
from megatron_bridge.training.state.progress import RunProgress


class TrainingPasses(Passes):
    def __init__(
        self, plan: Plan, engine: Engine, progress: RunProgress, metrics: MetricBuffer, bus: Bus
    ) -> None:
        self._plan, self._model, self._world = plan, engine.model, engine.world
        self._progress, self._metrics, self._bus = progress, metrics, bus
        self._contexts = engine.pipeline.pass_contexts
        self._watcher = ModuleWatcher(plan, engine, bus)
        self._sums: list[torch.Tensor] = []
        self._in_flight: dict[tuple[int, int], AuxiliaryLosses] = {}
        self._around_backward = ExitStack()
        self.loss_weights: dict[str, float] = {}

    def take_totals(self) -> torch.Tensor:
        """This rank's part of the step's loss sum, of its token count, and of a mismatch.

        The mismatch adds up to zero if the ranks that share a microbatch computed the same loss.
        """
        sums, self._sums = self._sums, []
        world = self._world
        if not sums:
            return torch.zeros(3, dtype=torch.float64, device=world.device)
        loss, count = torch.stack(sums).view(-1, 2).sum(0, dtype=torch.float64)
        if world.ranks.tp_rank > 0 or world.ranks.cp_rank > 0:
            return torch.stack([torch.zeros_like(loss), torch.zeros_like(count), -loss])
        return torch.stack([loss, count, loss * (world.ranks.tp_size * world.ranks.cp_size - 1)])

    def forward(
        self, model: Callable[[Batch], torch.Tensor], batch: Batch, place: PassInfo
    ) -> torch.Tensor:
        if not self._contexts:
            return self._forward(model, batch, place)
        with self._enter_contexts("forward", place.microbatch, place.chunk):
            return self._forward(model, batch, place)

    def backward_start(self, microbatch: int, chunk: int) -> None:
        if self._contexts:
            self._around_backward = self._enter_contexts("backward", microbatch, chunk)
        self._bus.emit(events.BackwardStart, **self._where(microbatch, chunk))
        self._model.training_pass = self._in_flight.pop((microbatch, chunk))  # for recomputation

    def backward_end(self, microbatch: int, chunk: int) -> None:
        self._model.training_pass = None
        self._bus.emit(events.BackwardEnd, **self._where(microbatch, chunk))
        self._around_backward.close()

    def gradient_sync(self) -> AbstractContextManager[Any]:
        return self._bus.phase("gradient_sync")

    def _forward(
        self, model: Callable[[Batch], torch.Tensor], batch: Batch, place: PassInfo
    ) -> torch.Tensor:
        where = self._where(place.microbatch, place.chunk)
        if self._bus.subscribers(events.ForwardStart):
            self._let_hooks_edit(batch, place, where)
        if cp_rank := self._world.ranks.cp_rank:
            self._reseed(place, "dropout", cp_rank)
        else:
            self._reseed(place, "dropout")
        self._watcher.start(batch, where)
        auxiliary = AuxiliaryLosses(batch, self._model)
        self._model.training_pass = self._in_flight[place.microbatch, place.chunk] = auxiliary
        output = model(batch)
        self._model.training_pass = None
        auxiliary.log(self._metrics)
        self._watcher.stop()
        if self._world.ranks.cp_size > 1:  # from here on, CP ranks must draw the same numbers
            self._reseed(place, "loss")
        if place.ends_model:
            output, token_losses = self._loss(output, batch, where)
            self._sums += output.detach(), batch.loss_mask.sum(dtype=output.dtype)
            self._bus.emit(events.LossReady, batch=batch, token_losses=token_losses, **where)
        self._bus.emit(events.ForwardEnd, batch=batch, **where)
        return output

    def _enter_contexts(
        self, direction: Literal["forward", "backward"], microbatch: int, chunk: int
    ) -> ExitStack:
        with ExitStack() as entered:
            for context in self._contexts:
                entered.enter_context(context(direction, microbatch, chunk))
            return entered.pop_all()

    def _where(self, microbatch: int, chunk: int) -> dict[str, int]:
        return {"step": self._progress.now.step, "microbatch": microbatch, "chunk": chunk}

    def _let_hooks_edit(self, batch: Batch, place: PassInfo, where: dict[str, int]) -> None:
        """Emit `ForwardStart`. All chunks draw the same numbers, to make the same edit."""
        rows = self._progress.now.step, self._world.ranks.dp_rank, place.microbatch
        self._world.reseed(derive_seed(self._plan.recipe.seed, "batch", *rows))
        before = {name: (tensor.shape, tensor.device) for name, tensor in batch.items()}
        before.pop("document_lengths", None)  # its width is only a count of documents
        self._bus.emit(events.ForwardStart, batch=batch, **where)
        if problem := _changed_shape(batch, before) or _bad_document_lengths(batch):
            hooks = " or ".join(hook for hook, _ in self._bus.subscribers(events.ForwardStart))
            raise InputError(f"hook {hooks}, in on_forward_start: {problem}")
        if self._plan.recipe.model.reads_tokens:
            # As in transformers, a negative label is no label.
            batch["loss_mask"] = batch.loss_mask.float() * (batch.labels >= 0)
            if place.ends_model:
                in_range = (batch.labels < self._plan.vocab_size).all()
                torch._assert_async(in_range, "a hook set a label beyond the vocabulary")

    def _reseed(self, place: PassInfo, purpose: str, *more: int) -> None:
        """Seed for each pass, so that no hook, evaluation or resume changes the dropout masks."""
        recipe, ranks = self._plan.recipe, self._world.ranks
        where = self._progress.now.step, ranks.dp_rank, ranks.pp_rank, place.microbatch, place.chunk
        seed = derive_seed(recipe.seed, purpose, *where, *more)
        uses_own_stream = recipe.model.dropout > 0 or recipe.parallel.sequence_parallel
        self._world.reseed(seed, tensor_parallel_stream=uses_own_stream)

    def _loss(
        self, output: Any, batch: Batch, where: dict[str, int]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        predictions = predictions_of(self._model, output, batch)
        loss = MicrobatchLoss(self._plan.loss, self.loss_weights, predictions)
        if self._bus.subscribers(events.LossComputed):
            self._bus.emit(
                events.LossComputed,
                batch=batch,
                token_losses=loss.token_losses,
                _predictions=predictions,
                _add_loss=loss.add,
                **where,
            )
        return loss.finish(self._metrics)


def _changed_shape(batch: Batch, before: dict[str, tuple[torch.Size, torch.device]]) -> str | None:
    for name, (shape, device) in before.items():
        now = batch.get(name)
        if not isinstance(now, torch.Tensor) or (now.shape, now.device) != (shape, device):
            return (
                f"batch[{name!r}] must stay a tensor of shape {tuple(shape)} on {device}. "
                "To leave tokens out, use loss_mask."
            )
    return None


def _bad_document_lengths(batch: Batch) -> str | None:
    if "document_lengths" not in batch:
        return None
    lengths, (samples, seq_length) = batch.document_lengths, batch.tokens.shape
    if not (
        isinstance(lengths, torch.Tensor)
        and lengths.is_cpu
        and lengths.dtype == torch.int64
        and lengths.shape[:-1] == (samples,)
    ):
        return (
            "batch['document_lengths'] must be an int64 tensor on the CPU, "
            f"of shape ({samples}, documents)."
        )
    for index, row in enumerate(lengths.tolist()):
        if sum(row) != seq_length or min(row) < 0:
            return (
                f"row {index} of batch['document_lengths'] is {row}, but must be lengths that "
                f"sum to seq_length, {seq_length}. Count a padded tail as a document."
            )
    return None
