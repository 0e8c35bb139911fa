"""The acts of one step, for the loop to put in order."""

import math
import time
from dataclasses import dataclass, replace

import torch

from megatron_bridge.core import events
from megatron_bridge.core.batch import Batch
from megatron_bridge.data.loading.loader import Loader
from megatron_bridge.data.order import Ids
from megatron_bridge.errors import InputError
from megatron_bridge.losses.terms import weights_at
from megatron_bridge.seeds import derive_seed
from megatron_bridge.training.agreement import Skip
from megatron_bridge.training.microbatches import TrainingPasses
from megatron_bridge.training.run import RunState


@dataclass(frozen=True)
class Gradients:
    """What the ranks know, all alike, once the backward passes are over."""

    loss: float
    norm: float
    norms: dict[str, float]
    lr: float
    loss_scale: float
    fault: str | None
    """Why they cannot be applied, if so."""


class Step:
    def __init__(self, run: RunState) -> None:
        self._run = run
        self._loader = Loader(
            run.feed,
            run.collator,
            run.world.ranks,
            batch_size=run.plan.timeline.batch_size,
            fewest_microbatches=run.engine.pipeline.fewest_microbatches,
            prefetch=run.recipe.data.prefetch,
        )
        self._passes = TrainingPasses(run)
        self._size = self._tokens = 0
        self._started = self._waited = 0.0
        self._is_decided = True

    def draw(self) -> Ids:
        """Take the next global batch, which moves the run's progress on."""
        run, before = self._run, self._run.progress
        self._started = time.perf_counter()
        ids = self._loader.draw(before.samples, before.total_samples, run.skipped_data).sample_ids
        self._size, self._waited = len(ids), time.perf_counter() - self._started
        self._tokens = self._size * run.recipe.model.seq_length
        self._passes.loss_weights = weights_at(run.plan.loss, before)
        run.progress = replace(
            before,
            step=before.step + 1,
            samples=before.samples + self._size,
            tokens=before.tokens + self._tokens,
            seconds=run.agreement.seconds,
        )
        self._reseed("step")
        return ids

    def load(self) -> list[Batch]:
        started = time.perf_counter()
        microbatches = self._loader.load()
        self._waited += time.perf_counter() - started
        return microbatches

    def close(self) -> None:
        self._loader.close()

    def forward_backward(self, microbatches: list[Batch]) -> Gradients:
        """The gradients of the mean loss over the global batch's unmasked tokens.

        Their count is known only afterwards. Until then the size of the batch stands in for it,
        which keeps fp16's range independent of the layout and usually needs no correction.
        """
        engine = self._run.engine
        if engine.exposed:
            engine.model.check_freezing(engine.exposed)
        loss_scale = engine.optimizer.loss_scale
        with engine.quantization.training(self._run.progress.step, self._run.bus):
            engine.pipeline.train(iter(microbatches), len(microbatches), self._passes, self._tokens)
        engine.optimizer.collect_gradients()
        mine = torch.cat([self._passes.take_totals(), engine.optimizer.squared_gradient_norms()])
        loss_sum, count, discord, *squares = self._run.world.sum(mine)
        if abs(discord) > 1e-5 * abs(loss_sum):
            raise InputError(
                "context- or tensor-parallel ranks computed different losses. A hook that edits a "
                "batch or adds a loss must do the same on all of them."
            )
        self._reseed("gradients")
        engine.optimizer.update_loss_scale(overflowed=not math.isfinite(sum(squares)))
        factor = (self._tokens / count if count else 1.0) / loss_scale
        engine.optimizer.gradient_scale.reset(factor)
        if engine.exposed and self._run.bus.subscribers(events.GradientsReady):
            engine.optimizer.gradient_scale.show()  # a hook holds parameters, with their gradients
        loss, norm = loss_sum / count if count else 0.0, math.sqrt(sum(squares)) * factor
        norms = [math.sqrt(square) * factor for square in squares]
        fault = None
        if not count:
            fault = "every token of the batch is masked"
        elif not math.isfinite(loss):
            fault = "the loss is not finite"
        elif not math.isfinite(norm):
            fault = "the gradients are not finite"
        self._is_decided = False
        by_name = dict(zip(engine.model.shapes, norms, strict=True))
        return Gradients(loss, norm, by_name, engine.optimizer.lr, loss_scale, fault)

    def request_skip(self, reason: str) -> None:
        if self._is_decided:
            raise InputError("this update is decided already. Call skip in on_gradients_ready.")
        self._run.agreement.ask(Skip(self._run.attribute(reason)))

    def agree_on_skip(self) -> str | None:
        """The first reason that any rank gave to skip the update."""
        self._is_decided = True
        self._run.agreement.exchange()
        return next((skip.reason for skip in self._run.agreement.take(Skip)), None)

    def update(self, gradients: Gradients) -> None:
        optimizer, limit = self._run.engine.optimizer, self._run.recipe.optimizer.clip_grad
        clipping = min(1.0, limit / (gradients.norm + 1e-6)) if limit else 1.0
        optimizer.update(self._size, clipping)
        self._run.progress = replace(self._run.progress, updates=self._run.progress.updates + 1)

    def metrics(self, gradients: Gradients, skipped: bool) -> dict[str, float]:
        if self._run.world.ranks.is_main:  # by one clock, so that all ranks report the same
            rate = self._tokens / (time.perf_counter() - self._started)
            self._run.logbook.add("tokens_per_second", rate, "mean", 1.0)
        self._run.logbook.add("data_wait_seconds", self._waited, "max", 1.0)
        return {
            "batch_size": self._size,
            "loss": gradients.loss,
            "lr": gradients.lr,
            "grad_norm": gradients.norm,
            "skipped": skipped,
        }

    def _reseed(self, stage: str) -> None:
        """In step-level events, hooks on all ranks draw the same random numbers."""
        self._run.world.reseed(derive_seed(self._run.recipe.seed, stage, self._run.progress.step))
