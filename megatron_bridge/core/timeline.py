"""How long a run and its learning-rate schedule last, worked out from the recipe."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from megatron_bridge.config.sections.base import keys_given
from megatron_bridge.config.sections.optimizer_and_lr_schedule import SchedulerConfig
from megatron_bridge.config.sections.train import TrainConfig
from megatron_bridge.errors import RecipeError


@dataclass(frozen=True)
class LRScheduleLengths:
    """The stretches of the learning-rate schedule, all in one unit."""

    unit: Literal["iters", "samples"]
    warmup: int
    decay: int
    wsd_decay: int | None


@dataclass(frozen=True)
class Timeline:
    """A run ends with the first whole step that reaches its duration."""

    train: TrainConfig
    seq_length: int
    epoch_size: int | None

    def batch_size(self, samples: int) -> int:
        """The global batch size of the step that starts after `samples` samples."""
        sizes = self.train.batch_sizes
        return sizes[max(start for start in sizes if start <= samples)]

    @property
    def target_samples(self) -> int | None:
        """The duration in samples, unless it is given in iterations."""
        train = self.train
        if train.train_tokens is not None:
            return -(-train.train_tokens // self.seq_length)
        if train.train_epochs is not None:
            if self.epoch_size is None:
                raise RecipeError(
                    "train.train_epochs: the length of a stream is unknown. "
                    "Use train_iters, train_samples or train_tokens."
                )
            return math.ceil(Fraction(str(train.train_epochs)) * self.epoch_size)
        return train.train_samples

    def end(self, step: int = 0, samples: int = 0) -> tuple[int, int]:
        """The last step and its count of samples, for a run that stands at `step` now."""
        last_step, target = self.train.train_iters, self.target_samples
        while True:
            size = self.batch_size(samples)
            limits = [start for start in self.train.batch_sizes if start > samples]
            if target is not None:
                limits.append(target)
            counts = [-((samples - limit) // size) for limit in limits]
            if last_step is not None:
                counts.append(last_step - step)
            steps = min(counts)
            if steps <= 0:
                return step, samples
            step, samples = step + steps, samples + steps * size

    def lr_schedule_lengths(self, scheduler: SchedulerConfig, last_step: int) -> LRScheduleLengths:
        target = self.target_samples
        if target is None or scheduler.given_in("iters"):
            return _lr_schedule_lengths(scheduler, "iters", last_step)
        return _lr_schedule_lengths(scheduler, "samples", target)


def _lr_schedule_lengths(
    scheduler: SchedulerConfig, unit: Literal["iters", "samples"], duration: int
) -> LRScheduleLengths:
    def length(stretch: str, whole: int) -> int | None:
        fraction = getattr(scheduler, f"{stretch}_fraction")
        count: int | None = getattr(scheduler, f"{stretch}_{unit}")
        return count if fraction is None else round(fraction * whole)

    stated_decay = length("lr_decay", duration)
    decay = duration if stated_decay is None else max(stated_decay, 1)
    warmup = length("lr_warmup", decay) or 0
    wsd_decay = length("lr_wsd_decay", decay)
    # A share of the run shrinks with it, so a trial run is no mistake in the schedule.
    if stated_decay is not None and scheduler.lr_decay_fraction is None and warmup >= decay:
        raise RecipeError(
            f"scheduler: the warm-up ends at {warmup} {unit}, but the decay at {decay}. Make "
            f"{scheduler.given_for('lr_decay')[0]} longer: it counts from the start of the run."
        )
    if wsd_decay is not None and warmup + wsd_decay > decay:
        raise RecipeError(
            f"scheduler: a warm-up of {warmup} and a final decay of {wsd_decay} do not fit in "
            f"{decay} {unit}. Shorten {scheduler.given_for('lr_wsd_decay')[0]} or the warm-up."
        )
    # A trial run may end inside its warm-up, which Megatron's scheduler would refuse.
    return LRScheduleLengths(unit, warmup, max(decay, warmup + 1), wsd_decay)


def unit_problems(train: TrainConfig, scheduler: SchedulerConfig) -> Iterator[str]:
    """Iteration and sample fields do not mix."""
    for duration, others, unit in (
        ("train_iters", scheduler.given_in("samples"), "iters"),
        ("train_samples", scheduler.given_in("iters"), "samples"),
    ):
        for key in others if keys_given(train, duration) else ():
            stretch = key.rpartition("_")[0]
            yield (
                f"scheduler.{key} and train.{duration} mix iterations with samples. "
                f"Set {key} to null, and use {stretch}_{unit} or {stretch}_fraction."
            )
