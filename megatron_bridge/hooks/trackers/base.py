"""`Tracker`, the base class of the TensorBoard, MLflow and W&B hooks."""

import importlib.util
import logging
import re
import resource
import sys
import time
import uuid
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar

from pydantic import PrivateAttr

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.secrets import masked, public_settings, without_secrets
from megatron_bridge.config.sections.base import Positive
from megatron_bridge.config.units import PositiveCount, Seconds
from megatron_bridge.core import events
from megatron_bridge.core.hook import ONE_OR_MANY, Hook
from megatron_bridge.core.run import Run, State
from megatron_bridge.errors import install_command
from megatron_bridge.hooks.metrics.params_norm import log_params_norm
from megatron_bridge.hooks.metrics.throughput import (
    EtaEstimator,
    flops_per_token,
    known_peak_tflops,
)
from megatron_bridge.hooks.trackers.delivery import Delivery
from megatron_bridge.hooks.trackers.records import Axis, Point, Position, TrackedRun
from megatron_bridge.storage.links import open_to_append

Axes = Annotated[tuple[Axis, ...], ONE_OR_MANY]

_GIB = 2**30
_ID = re.compile(r"\w[\w.-]{0,127}")  # trackers put the id in file names and in queries

_log = logging.getLogger(__name__)


class Tracker(Hook):
    """Send the recipe and each step's metrics to an experiment tracker.

    A subclass defines `write`, and optionally `open`, `write_texts`, `rewind` and `close`. They are
    called in order on a background thread of the main rank, so they may block. A call that raises
    is retried later with the same arguments.
    """

    rewinds = False

    name: str | None = None
    """The run's name in the tracker. By default it is the name of the run's folder."""
    also_by: Axes = ()
    """Extra x-axes, besides steps, to plot each metric against, as in `by_tokens/loss`."""
    peak_tflops: Positive | None = None
    """One device's peak TFLOP/s, for the metric `mfu` (model FLOPs utilisation). For a known GPU
    the default is its dense 16-bit peak."""
    queue_size: PositiveCount = 10_000
    """How many steps' metrics are buffered while the tracker is unreachable."""
    exit_wait: Seconds = 15.0
    """How long to wait at the end of a job for the remaining metrics to be sent."""

    requires: ClassVar[Mapping[str, str]] = {}
    """The modules that the tracker imports, each with the name of the package that provides it."""
    pause: ClassVar[float] = 1.0
    """The seconds between two calls of `write`, during which points are batched."""

    _id: str | None = None
    _delivery: Delivery | None = None
    _eta: EtaEstimator = PrivateAttr(default_factory=EtaEstimator)
    _flops: float | None = None
    _peak: float | None = None
    _loss_scale: float | None = None

    def open(self, run: TrackedRun) -> None:
        """Find the tracker's run by `run.id`, or create it."""

    @abstractmethod
    def write(self, points: Sequence[Point]) -> None:
        """Store some steps' metrics."""

    def write_texts(self, position: Position, texts: Mapping[str, str]) -> None:
        """Store the texts that hooks logged in a step, by name. They are plain text, not markup."""

    def rewind(self, position: Position) -> None:
        """Called after a rollback. The metrics written after `position` are obsolete."""

    def close(self, state: State, reason: str) -> None:
        """Called when this job ends."""

    def flops_per_token(self, run: Run) -> float | None:
        """The model's FLOPs per token. Override it to get `tflops` and `mfu` for a custom model."""
        return flops_per_token(run.recipe.model, run.parameter_shapes, set(run.trained_names))

    def derived_metrics(self, run: Run, metrics: Mapping[str, float]) -> dict[str, float]:
        """The extra metrics to track with a training step's own, such as `tflops` and `mfu`."""
        derived: dict[str, float] = {
            "skipped_updates": run.progress.step - run.progress.updates,
            "seconds_left": self._eta.seconds_left(run, metrics),
        }
        if self._loss_scale is not None:
            derived["loss_scale"] = self._loss_scale
        if self._flops is not None:
            tflops = metrics["tokens_per_second"] * self._flops / run.ranks.world_size / 1e12
            derived["tflops"] = tflops
            if self._peak:
                derived["mfu"] = tflops / self._peak
        return derived

    def recipe_problems(self, recipe: Recipe) -> Iterable[str]:
        for module, package in self.requires.items():
            spec = importlib.util.find_spec(module)
            # Without an origin it is only a folder, such as the `wandb/` that other runs leave.
            if spec is None or spec.origin is None:
                yield f"{module} is not installed. Run: {install_command(package)}"

    def on_setup(self, event: events.Setup) -> None:
        self._id = self._loss_scale = None

    def on_train_start(self, event: events.TrainStart) -> None:
        run = event.run
        if not run.ranks.is_main:
            return
        is_new = not run.checkpoints  # a branch has loaded its trunk's id, and must not use it
        self._id = _persistent_id(run, None if is_new else self._id)
        self._eta = EtaEstimator()
        self._flops = self.flops_per_token(run)
        self._peak = self.peak_tflops or _device_peak(run)
        tracked = TrackedRun(
            id=self._id,
            name=self.name or run.directory.name,
            directory=run.directory,
            settings=public_settings(run.recipe.to_dict()),
            resumed_at=None if is_new else _position(run),
        )
        label = run.activity.hook or type(self).__name__
        self._delivery = Delivery(label, self.write, self.queue_size, self.pause)
        self._delivery.put(partial(self.open, tracked))

    def on_step_end(self, event: events.StepEnd) -> None:
        self._loss_scale = event.loss_scale
        log_params_norm(event.run)

    def on_phase_end(self, event: events.PhaseEnd) -> None:
        if event.name != "forward_backward":  # a maximum logged later can cost a collective
            return
        for name, size in _memory(event.run).items():
            event.run.log(name, size / _GIB, reduce="max")  # unchanged if two trackers log it

    def on_metrics_ready(self, event: events.MetricsReady) -> None:
        if self._delivery is None:
            return
        position = vars(_position(event.run))
        metrics = {name: float(value) for name, value in event.metrics.items() if name != "step"}
        if "loss" in metrics:
            metrics = self.derived_metrics(event.run, metrics) | metrics
        else:  # an evaluation on resuming, at a step whose counters are written already
            metrics = {name: value for name, value in metrics.items() if name not in position}
        self._loss_scale = None  # with `every`, MetricsReady may come without a StepEnd
        self._delivery.put(Point(**position, time=time.time(), metrics=metrics))
        if event.texts:
            texts = {name: masked(text) for name, text in event.texts.items()}
            self._delivery.put_expendable(partial(self.write_texts, _position(event.run), texts))

    def on_checkpoint_loaded(self, event: events.CheckpointLoaded) -> None:
        if self._delivery is not None:  # a rollback
            self._eta = EtaEstimator()
            self._delivery.put(partial(self.rewind, _position(event.run)))

    def on_train_end(self, event: events.TrainEnd) -> None:
        if self._delivery is not None:
            delivery, self._delivery = self._delivery, None
            delivery.put(partial(self.close, event.state, without_secrets(event.reason)))
            delivery.close(self.exit_wait)

    def state_dict(self) -> dict[str, Any]:
        return {"id": self._id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._id = state.get("id")


def _persistent_id(run: Run, saved: str | None) -> str:
    """The run's id. The file survives a crash before any save; `saved` survives a lost file."""
    with open_to_append(run.directory / "tracking_id") as file:
        file.seek(0)
        known = file.read(1000).decode(errors="replace").strip()
        if _ID.fullmatch(known):
            return known
        if known:
            _log.warning("%s holds no usable id, and is replaced.", file.name)
        chosen = saved if isinstance(saved, str) and _ID.fullmatch(saved) else uuid.uuid4().hex
        file.truncate(0)
        file.write(f"{chosen}\n".encode())
    return chosen


def _position(run: Run) -> Position:
    progress = run.progress
    return Position(step=progress.step, samples=progress.samples, tokens=progress.tokens)


def _device_peak(run: Run) -> float | None:
    from torch import cuda

    is_gpu = run.device.type == "cuda"
    return known_peak_tflops(cuda.get_device_name(run.device)) if is_gpu else None


def _memory(run: Run) -> dict[str, int]:
    """Memory use in bytes. The allocator counts on the host, so this does not synchronise."""
    if run.device.type != "cuda":
        unit = 1 if sys.platform == "darwin" else 1024
        return {"memory/peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}
    from torch import cuda

    counts = cuda.memory_stats(run.device)
    return {
        "memory/peak_gib": counts["allocated_bytes.all.peak"],
        "memory/reserved_gib": counts["reserved_bytes.all.current"],
    }
