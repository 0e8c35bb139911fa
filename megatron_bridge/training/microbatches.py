"""A training microbatch's way through a chunk: its events, its random seed and its loss."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Literal

import torch

from megatron_bridge.core import events
from megatron_bridge.core.batch import Batch
from megatron_bridge.engine.model.predictions import predictions_of
from megatron_bridge.engine.pipeline import Passes, PassInfo
from megatron_bridge.errors import InputError
from megatron_bridge.seeds import derive_seed
from megatron_bridge.training.module_outputs import ModuleWatcher
from megatron_bridge.training.objective import MicrobatchLoss
from megatron_bridge.training.run import RunState


class TrainingPasses(Passes):
    def __init__(self, run: RunState) -> None:
        self._run, self._bus = run, run.bus
        self._sums: list[torch.Tensor] = []
        self._contexts = run.engine.pipeline.pass_contexts
        self._around_backward = ExitStack()
        self.loss_weights: dict[str, float] = {}
        self._watcher = ModuleWatcher(run)
        self._balancing = run.engine.model.balancing

    def take_totals(self) -> torch.Tensor:
        """This rank's share of the step's loss sum, of its token count, and of a check.

        The check adds up to zero if the ranks that share a microbatch computed the same loss.
        """
        sums, self._sums, world = self._sums, [], self._run.world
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
        if self._balancing:
            self._balancing.backward_start(microbatch, chunk)

    def backward_end(self, microbatch: int, chunk: int) -> None:
        if self._balancing:
            self._balancing.backward_end()
        self._bus.emit(events.BackwardEnd, **self._where(microbatch, chunk))
        self._around_backward.close()

    def gradient_sync(self) -> AbstractContextManager[Any]:
        return self._bus.phase("gradient_sync")

    def _forward(
        self, model: Callable[[Batch], torch.Tensor], batch: Batch, place: PassInfo
    ) -> torch.Tensor:
        where = self._where(place.microbatch, place.chunk)
        if self._bus.subscribers(events.ForwardStart):
            self._offer(batch, place, where)
        self._reseed(place, "dropout", *filter(None, [self._run.world.ranks.cp_rank]))
        self._watcher.start(batch, where)
        if self._balancing:
            self._balancing.forward_start(batch, place.microbatch, place.chunk)
        output = model(batch)
        if self._balancing and (balance := self._balancing.forward_end()):
            self._run.logbook.add("moe/balancing_loss", balance[0], "mean", balance[1])
        self._watcher.stop()
        if self._run.world.ranks.cp_size > 1:  # from here on, these ranks must draw alike again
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
        return {"step": self._run.progress.step, "microbatch": microbatch, "chunk": chunk}

    def _offer(self, batch: Batch, place: PassInfo, where: dict[str, int]) -> None:
        """Let hooks edit the batch. Every chunk draws the same numbers, to make the same edit."""
        run = self._run
        rows = run.progress.step, run.world.ranks.dp_rank, place.microbatch
        run.world.reseed(derive_seed(run.recipe.seed, "batch", *rows))
        before = {name: (tensor.shape, tensor.device) for name, tensor in batch.items()}
        before.pop("document_lengths", None)  # its width is only a count of documents
        self._bus.emit(events.ForwardStart, batch=batch, **where)
        if problem := _changed_shape(batch, before) or _bad_document_lengths(batch):
            hooks = " or ".join(hook for hook, _ in self._bus.subscribers(events.ForwardStart))
            raise InputError(f"hook {hooks}, in on_forward_start: {problem}")
        if place.ends_model and run.recipe.model.reads_tokens:
            # As in transformers, a negative label is no label.
            batch["loss_mask"] = batch.loss_mask.float() * (batch.labels >= 0)
            in_range = (batch.labels < run.plan.vocab_size).all()
            torch._assert_async(in_range, "a hook set a label beyond the vocabulary")

    def _reseed(self, place: PassInfo, purpose: str, *more: int) -> None:
        """Dropout then depends on nothing that a hook, an evaluation or a resume did before."""
        run, ranks = self._run, self._run.world.ranks
        where = run.progress.step, ranks.dp_rank, ranks.pp_rank, place.microbatch, place.chunk
        seed = derive_seed(run.recipe.seed, purpose, *where, *more)
        uses_own_stream = run.recipe.model.dropout > 0 or run.recipe.parallel.sequence_parallel
        run.world.reseed(seed, tensor_parallel_stream=uses_own_stream)

    def _loss(
        self, output: Any, batch: Batch, where: dict[str, int]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        predictions = predictions_of(self._run.engine.model, output, batch)
        loss = MicrobatchLoss(self._run.plan.loss, self.loss_weights, predictions)
        if self._bus.subscribers(events.LossComputed):
            self._bus.emit(
                events.LossComputed,
                batch=batch,
                token_losses=loss.token_losses,
                _predictions=predictions,
                _add_loss=loss.add,
                **where,
            )
        return loss.finish(self._run.logbook)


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
