"""A training microbatch's way through a chunk: its events, its random seed and its loss."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from megatron_bridge.config.errors import InputError, RecipeError
from megatron_bridge.core import events
from megatron_bridge.core.batch import Batch
from megatron_bridge.core.patterns import matching
from megatron_bridge.core.seeds import derive_seed
from megatron_bridge.engine.cross_entropy import masked_sum
from megatron_bridge.engine.pipeline import Passes, Place
from megatron_bridge.training.run import RunState


class TrainingPasses(Passes):
    def __init__(self, run: RunState) -> None:
        self._run, self._bus = run, run.bus
        self._sums: list[torch.Tensor] = []
        self._running: dict[str, int] | None = None
        self._watch_modules()

    def take_totals(self) -> torch.Tensor:
        """This rank's share of the step's loss sum and token count."""
        sums, self._sums = self._sums, []
        if not sums or self._run.world.ranks.tp_rank > 0:
            return torch.zeros(2, dtype=torch.float64, device=self._run.world.device)
        return torch.stack(sums).view(-1, 2).sum(0, dtype=torch.float64)

    def forward(
        self, model: Callable[[Batch], torch.Tensor], batch: Batch, place: Place
    ) -> torch.Tensor:
        where = self._where(place.microbatch, place.chunk)
        self._bus.emit(events.ForwardStart, batch=batch, **where)
        self._reseed(place)
        self._running = where
        output = model(batch)
        self._running = None
        if place.ends_model:
            output = self._loss(output, batch, where)
            self._sums += output.detach(), batch.loss_mask.sum(dtype=output.dtype)
        self._bus.emit(events.ForwardEnd, batch=batch, **where)
        return output

    def backward_start(self, microbatch: int, chunk: int) -> None:
        self._bus.emit(events.BackwardStart, **self._where(microbatch, chunk))

    def backward_end(self, microbatch: int, chunk: int) -> None:
        self._bus.emit(events.BackwardEnd, **self._where(microbatch, chunk))

    def gradient_sync(self) -> AbstractContextManager[Any]:
        return self._bus.phase("gradient_sync")

    def _where(self, microbatch: int, chunk: int) -> dict[str, int]:
        return {"step": self._run.progress.step, "microbatch": microbatch, "chunk": chunk}

    def _reseed(self, place: Place) -> None:
        """Dropout then depends on nothing that a hook, an evaluation or a resume did before."""
        run, ranks = self._run, self._run.world.ranks
        where = run.progress.step, ranks.dp_rank, ranks.pp_rank, place.microbatch, place.chunk
        seed = derive_seed(run.recipe.seed, "dropout", *where)
        run.world.reseed(seed, tensor_parallel_stream=run.recipe.model.dropout > 0)

    def _loss(self, hidden: torch.Tensor, batch: Batch, where: dict[str, int]) -> torch.Tensor:
        layer = self._run.engine.model.output_layer()
        if not self._bus.subscribers(events.LossComputed):
            return layer.loss_sum(hidden, batch.labels, batch.loss_mask)
        token_losses, logsumexp = layer.token_losses(hidden, batch.labels)
        terms = [("cross_entropy", token_losses, 1.0)]

        def add_loss(name: str, per_token: torch.Tensor, weight: float) -> None:
            _check_term(name, per_token, token_losses.shape, [term[0] for term in terms])
            terms.append((name, per_token, weight))

        self._bus.emit(
            events.LossComputed,
            batch=batch,
            token_losses=token_losses,
            logsumexp=logsumexp,
            _logits=functools.cache(lambda: layer.logits(hidden)),
            _add_loss=add_loss,
            **where,
        )
        total = token_losses.new_zeros(())
        for name, per_token, weight in terms:
            term = masked_sum(per_token.float(), batch.loss_mask)
            total = total + weight * term
            if len(terms) > 1:
                count = batch.loss_mask.sum()
                self._run.logbook.add(f"loss/{name}", term / count, "mean", count)
        return total

    def _watch_modules(self) -> None:
        model = self._run.engine.model
        watchers: dict[str, set[str]] = {}
        for hook, _ in self._bus.subscribers(events.ModuleOutput):
            for pattern in self._run.plan.hooks[hook].modules:
                try:
                    names = matching(pattern, model.module_names, "module")
                except InputError as error:
                    raise RecipeError(f"hooks.{hook}.modules: {error}") from None
                for name in names:
                    watchers.setdefault(name, set()).add(hook)
        for name, module in model.modules():
            if name in watchers:
                module.register_forward_hook(functools.partial(self._report, name, watchers[name]))

    def _report(self, name: str, hooks: set[str], module: Any, inputs: Any, output: Any) -> None:
        if self._running is None or not self._bus.subscribers(events.ModuleOutput):
            return  # a recomputation, an evaluation, or a step that the hooks sit out
        if isinstance(output, tuple):  # Megatron leaves it to the caller to add a bias
            output = output[0] if output[1] is None else output[0] + output[1]
        with self._run.world.private_randomness():
            self._bus.emit_to(
                hooks, events.ModuleOutput, name=name, output=output.detach(), **self._running
            )


def _check_term(name: str, per_token: object, shape: torch.Size, taken: list[str]) -> None:
    if name in taken:
        raise InputError(f"the loss has a term {name!r} already. Give this one another name.")
    if not isinstance(per_token, torch.Tensor) or per_token.shape != shape:
        got = tuple(per_token.shape) if isinstance(per_token, torch.Tensor) else per_token
        raise InputError(
            f"the loss {name!r} needs a value for each token, shaped {tuple(shape)} like "
            f"token_losses, not {got!r}. A scalar would depend on the micro-batch size."
        )
