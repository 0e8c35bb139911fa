"""The parts of one training step: draw and load the batch, and run the passes."""

import math
import time
from dataclasses import dataclass, replace

import torch

from megatron_bridge.config.recipe import tokens_per_sample
from megatron_bridge.core import events
from megatron_bridge.core.batch import Batch
from megatron_bridge.core.bus import Bus
from megatron_bridge.data.loading.loader import Loader
from megatron_bridge.data.loading.order_metrics import order_metrics
from megatron_bridge.data.order import Ids
from megatron_bridge.engine.engine import Engine
from megatron_bridge.losses.terms import weights_at
from megatron_bridge.planning.plan import Plan
from megatron_bridge.seeds import derive_seed
from megatron_bridge.training.agreement.exchange import Agreement
from megatron_bridge.training.agreement.requests import SetRate
from megatron_bridge.training.passes.microbatches import TrainingPasses
from megatron_bridge.training.state.progress import RunProgress
from megatron_bridge.training.update import Gradients, Update


@dataclass
class Step:
    plan: Plan
    engine: Engine
    loader: Loader
    progress: RunProgress
    agreement: Agreement
    bus: Bus

    def __post_init__(self) -> None:
        metrics = self.agreement.logged
        self._passes = TrainingPasses(self.plan, self.engine, self.progress, metrics, self.bus)
        self._size = self._tokens = 0
        self._data_metrics: dict[str, float] = {}
        self._started = self._waited = 0.0
        self._no_and_yes = torch.tensor([[0.0], [1.0]], device=self.engine.world.device).double()

    def draw(self) -> Ids:
        """Draw the next global batch, and advance the run's counters."""
        before = self.progress.now
        self._started = time.perf_counter()
        skipped = self.progress.skipped_data
        ids = self.loader.draw(before.samples, before.total_samples, skipped).sample_ids
        self._waited = time.perf_counter() - self._started
        self._data_metrics = order_metrics(self.loader.feed, before.samples, skipped)
        self.progress.is_settled = False
        self._size = len(ids)
        self._tokens = self._size * tokens_per_sample(self.plan.recipe)
        self._passes.loss_weights = weights_at(self.plan.loss, before)
        self.progress.now = replace(
            before,
            step=before.step + 1,
            samples=before.samples + self._size,
            tokens=before.tokens + self._tokens,
            seconds=self.agreement.seconds,
        )
        self._reseed("step")
        return ids

    def load(self) -> list[Batch]:
        started = time.perf_counter()
        microbatches = self.loader.load()
        self._waited += time.perf_counter() - started
        self.agreement.logged.add("data_wait_seconds", self._waited, "max", 1.0)
        self._passes.prepare(microbatches)
        return microbatches

    def forward_backward(self, microbatches: list[Batch]) -> Update:
        """Accumulate the gradients of the mean loss over the global batch's unmasked tokens.

        The number of those is known only afterwards, so the loss is first divided by the number
        of all tokens. That keeps fp16's range independent of the layout, and is corrected later.
        """
        engine = self.engine
        engine.model.check_freezing()
        engine.model.expert_biases.start_step()
        loss_scale = engine.optimizer.loss_scale
        self._passes.start(microbatches)
        with engine.quantization.training(self.progress.now.step, self.bus):
            engine.pipeline.train(iter(microbatches), len(microbatches), self._passes, self._tokens)
        engine.optimizer.collect_gradients()
        is_watched = bool(self.bus.subscribers(events.GradientsReady))
        step = self.progress.now.step
        has_requests = is_watched or self.agreement.has_unsent(SetRate, lambda r: r.step < step)
        totals, own_squares = self._passes.totals.mine(), engine.optimizer.squared_gradient_norms()
        mine = torch.cat([self._no_and_yes[int(has_requests)], totals, own_squares])
        asking_ranks, *sums = engine.world.sum(mine)
        loss_sum, count = self._passes.totals.settle(sums[: len(totals)])
        squares = sums[len(totals) :]
        self._reseed("gradients")
        engine.optimizer.update_loss_scale(overflowed=not math.isfinite(sum(squares)))
        factor = (self._tokens / count if count else 1.0) / loss_scale
        engine.optimizer.gradient_scale.reset(factor)
        loss = loss_sum / count if count else 0.0
        fault = None
        if not count:
            fault = "every token of the batch is masked"
        elif not math.isfinite(loss):
            fault = "the loss is not finite"
        gradients = Gradients(loss, loss_scale, fault)
        parts = self.plan.recipe, engine, self.progress, self.agreement, self.bus
        update = Update(*parts, gradients, self._size, must_agree=asking_ranks > 0)
        update.record_norms(own_squares, squares)
        if engine.model.exposed and is_watched:
            engine.optimizer.gradient_scale.show()  # a hook holds parameters, with their gradients
        return update

    def finish(self, update: Update, skipped: bool) -> dict[str, float]:
        """Returns the step's metrics."""
        update.is_over, gradients = True, update.gradients
        if self.engine.world.ranks.is_main:  # by one clock, so that all ranks report the same
            rate = self._tokens / (time.perf_counter() - self._started)
            self.agreement.logged.add("tokens_per_second", rate, "mean", 1.0)
        return {
            "batch_size": self._size,
            "loss": gradients.loss,
            **update.lr_metrics,
            "grad_norm": gradients.norm,
            "skipped": skipped,
            **self._data_metrics,
        }

    def _reseed(self, stage: str) -> None:
        """In step-level events, hooks on all ranks draw the same random numbers."""
        self.engine.world.reseed(derive_seed(self.plan.recipe.seed, stage, self.progress.now.step))
