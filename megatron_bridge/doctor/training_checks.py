"""Trains a tiny model on the job's ranks, to check parallel layouts, resuming and hook requests."""

import math
import random
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import PrivateAttr

from megatron_bridge.core import events
from megatron_bridge.core.hook import Hook
from megatron_bridge.placement import Placement
from megatron_bridge.planning.hook_catalog import ON_BY_DEFAULT
from megatron_bridge.testing import Interrupt, tiny_recipe
from megatron_bridge.training.trainer import Trainer

STEPS, STOP = 4, 2
# As in `verify`.
_LOSS_TOLERANCE, _NORM_TOLERANCE = 1e-4, 1e-3
_SAMPLES, _VOCABULARY = 256, 256


class StepRecord(NamedTuple):
    step: int
    samples: tuple[int, ...]
    loss: float
    grad_norm: float


@dataclass
class RunRecord:
    steps: list[StepRecord] = field(default_factory=list)
    actions: list[str] = field(default_factory=list)
    weights: int = 0
    """A checksum of this rank's final weights."""


class RunRecorder(Hook):
    """Records the steps of its rank, and the requests that were carried out."""

    rewinds = False

    _record: RunRecord = PrivateAttr(default_factory=RunRecord)
    _samples: tuple[int, ...] = ()

    def on_step_start(self, event: events.StepStart) -> None:
        self._samples = event.sample_ids

    def on_step_end(self, event: events.StepEnd) -> None:
        step = StepRecord(event.step, self._samples, event.loss, event.grad_norm)
        self._record.steps.append(step)

    def on_update_skipped(self, event: events.UpdateSkipped) -> None:
        self._record.actions.append(f"skip {event.step}")

    def on_eval_end(self, event: events.EvalEnd) -> None:
        self._record.actions.append(f"evaluate {event.run.progress.step}")

    def on_checkpoint_saved(self, event: events.CheckpointSaved) -> None:
        self._record.actions.append(f"save {event.step}")

    def on_checkpoint_loaded(self, event: events.CheckpointLoaded) -> None:
        self._record.actions.append(f"load {event.step}")

    def on_loop_end(self, event: events.LoopEnd) -> None:
        record = self._record
        record.actions.append(f"end {event.run.progress.step}")
        if not event.run.recipe.parallel.uses_fsdp:
            for parameter in event.run.parameters().values():
                record.weights = zlib.crc32(parameter.numpy(force=True).tobytes(), record.weights)


class RequestsFromLastRank(Hook):
    """Requests a skip, an evaluation, a save, a rollback and a stop, from the last rank only."""

    rewinds = False

    def on_gradients_ready(self, event: events.GradientsReady) -> None:
        if event.step == 1 and _is_last_rank(event):
            event.skip("the doctor asks for it")

    def on_step_end(self, event: events.StepEnd) -> None:
        run = event.run
        if not _is_last_rank(event):
            return
        if event.step == 2:
            run.request_eval(samples=8)
            run.request_save(background=False)
        elif event.step == 3 and not run.rollbacks:
            run.request_rollback("the doctor asks for it")
        elif event.step == 3:
            run.request_stop("the doctor asks for it")


_REQUESTED = ["skip 1", "evaluate 2", "save 2", "load 2", "end 3"]


def _is_last_rank(event: events.Event) -> bool:
    return event.run.ranks.rank == event.run.ranks.world_size - 1


def model_parallel_size(world_size: int) -> int:
    """The tp or pp size to test: the smallest prime factor up to 7, or 1 if there is none."""
    return min((size for size in (2, 3, 5, 7) if world_size % size == 0), default=1)


def other_layouts(world_size: int) -> dict[str, dict[str, Any]]:
    """The layouts to test, by name, as overrides of the data-parallel reference run."""
    layouts: dict[str, dict[str, Any]] = {"micro_batch_size=1": {"train.micro_batch_size": 1}}
    if (size := model_parallel_size(world_size)) > 1:
        layouts[f"tp={size}"] = {"parallel.tp": size, "parallel.sequence_parallel": True}
        layouts[f"pp={size} vpp=2"] = {"parallel.pp": size, "parallel.vpp": 2}
    if world_size > 1:
        layouts["shard=parameters"] = {"parallel.shard": "parameters"}
    return layouts


class TrainingChecks:
    """All ranks call each public method. It returns the problem that this rank found, if any."""

    def __init__(self, placement: Placement, scratch: Path, settings: dict[str, Any]) -> None:
        self._placement, self._scratch = placement, scratch
        size = model_parallel_size(placement.world_size)
        self._settings = settings | {
            "deterministic": True,
            "numeric_checks.compare_replicas": False,  # so that every check runs, and names a rank
            "model.num_layers": 2 * size,
            "model.hidden_size": 32 * size,
            "model.ffn_hidden_size": 48 * size,
            "model.num_attention_heads": 2 * size,
            "model.num_query_groups": size,
            "model.seq_length": 8 * size,
            "data.cache_dir": str(scratch / "cache"),
            "train.train_iters": STEPS,
            "train.global_batch_size": 4 * placement.world_size,
        }
        # Default hooks would print, handle signals, or stop before a short SLURM job times out.
        self._settings |= {f"hooks.{name}": False for name in ON_BY_DEFAULT}
        draw = random.Random(0)
        self._rows = [draw.choices(range(_VOCABULARY), k=8 * size + 1) for _ in range(_SAMPLES)]
        self._reference = RunRecord()

    def train_reference(self) -> str | None:
        torch.set_float32_matmul_precision("highest")  # NGC's images switch TF32 on
        self._reference = self._train("reference")
        if self._reference.actions != [f"end {STEPS}"]:
            return f"the data-parallel run did this: {', '.join(self._reference.actions)}"
        return None

    def try_layout(self, name: str) -> str | None:
        changes = other_layouts(self._placement.world_size)[name]
        record = self._train(name, changes=changes)
        difference = _first_difference(self._reference.steps, record.steps, is_exact=False)
        return difference and f"with {name}, {difference}"

    def try_resume(self) -> str | None:
        stopped = self._train("resume", _SaveAndStop(at=STOP))
        resumed = self._train("resume")
        steps = stopped.steps + resumed.steps
        if difference := _first_difference(self._reference.steps, steps, is_exact=True):
            return f"with a stop after step {STOP}, {difference}"
        if resumed.weights != self._reference.weights:
            return "the resumed run ends with other weights than the unbroken one"
        return None

    def try_requests(self) -> tuple[str | None, int]:
        """Also returns the checksum of the weights, which must be equal on all ranks."""
        record = self._train("requests", RequestsFromLastRank())
        if record.actions == _REQUESTED:
            return None, record.weights
        return f"it did {record.actions}, and not {_REQUESTED}", record.weights

    def _train(self, name: str, *hooks: Hook, changes: dict[str, Any] | None = None) -> RunRecord:
        recipe = tiny_recipe(self._scratch / name, self._settings | (changes or {}))
        recorder = RunRecorder()
        datasets = {"train": self._rows, "valid": self._rows}
        Trainer(recipe, [recorder, *hooks], datasets=datasets, placement=self._placement).fit()
        return recorder._record


class _SaveAndStop(Interrupt):
    def on_last_step(self, event: events.LastStep) -> None:
        event.run.request_save(background=False)


def _first_difference(
    wanted: Sequence[StepRecord], got: Sequence[StepRecord], is_exact: bool
) -> str | None:
    if (numbers := [each.step for each in got]) != [each.step for each in wanted]:
        return f"the run takes the steps {numbers}"
    for expected, step in zip(wanted, got, strict=True):
        if step.samples != expected.samples:
            return f"step {step.step} trains on other samples"
        for figure, tolerance in (("loss", _LOSS_TOLERANCE), ("grad_norm", _NORM_TOLERANCE)):
            right, value = getattr(expected, figure), getattr(step, figure)
            if not math.isclose(right, value, rel_tol=0 if is_exact else tolerance):
                return f"{figure} at step {step.step} is {value:.9g}, and not {right:.9g}"
    return None
