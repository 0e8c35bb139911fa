"""Computes the length of a run, its batch-size ramp-up, and its learning-rate warm-up and decay."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from megatron_bridge.config.sections.scheduler import SchedulerConfig
from megatron_bridge.config.sections.train import TrainConfig
from megatron_bridge.core.sample_lengths import EarlierLengths, SampleLengths
from megatron_bridge.errors import RecipeError


@dataclass(frozen=True)
class LRScheduleLengths:
    """The lengths of the learning-rate schedule's phases, all in one unit."""

    unit: Literal["iters", "samples"]
    warmup: int
    decay: int
    wsd_decay: int | None
    by_tokens: SampleLengths | None = None
    """Set if the schedule follows tokens across a change of `seq_length`. Its unit is then a
    sample of the first length, so that it keeps the very curve that the trunk had."""

    def position(self, updates: int, samples: int) -> float:
        if self.by_tokens:
            return self.by_tokens.tokens_in(samples) / self.by_tokens.first
        return samples if self.unit == "samples" else updates


@dataclass(frozen=True)
class Past:
    """What a branch has behind it, under batch sizes and lengths that its recipe does not give."""

    step: int = 0
    samples: int = 0
    tokens: int = 0
    earlier_lengths: EarlierLengths = ()
    """They count the samples of applied updates, as the learning-rate schedule does."""


@dataclass(frozen=True)
class Timeline:
    """A run's batch sizes and duration. It ends after the first step that reaches the duration."""

    train: TrainConfig
    tokens_per_sample: int
    epoch_size: int | None
    past: Past = Past()

    def tokens_at(self, samples: int) -> int:
        """The tokens consumed with the first `samples` samples, from the branch point on."""
        return self.past.tokens + (samples - self.past.samples) * self.tokens_per_sample

    def batch_size(self, samples: int) -> int:
        """The global batch size of the step that starts after `samples` samples."""
        sizes = self.train.batch_sizes
        return sizes[max(start for start in sizes if start <= samples)]

    @property
    def target_samples(self) -> int | None:
        """The duration in samples, unless it is given in iterations."""
        train = self.train
        if train.train_tokens is not None:
            return max(1, -((self.tokens_at(0) - train.train_tokens) // self.tokens_per_sample))
        if train.train_epochs is not None:
            if self.epoch_size is None:
                raise RecipeError(
                    "train.train_epochs: the length of a stream is unknown. "
                    "Use train_iters, train_samples or train_tokens."
                )
            return math.ceil(Fraction(str(train.train_epochs)) * self.epoch_size)
        return train.train_samples

    def end(self, step: int = 0, samples: int = 0) -> tuple[int, int]:
        """The final step and sample count of a run that is now at `step` and `samples`."""
        if not step:
            step, samples = self.past.step, self.past.samples
        last_step = self.train.train_iters
        target = self.target_samples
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
            step += steps
            samples += steps * size

    def lr_schedule_lengths(self, scheduler: SchedulerConfig, last_step: int) -> LRScheduleLengths:
        duration = self.target_samples
        unit: Literal["iters", "samples"] = "samples"
        if duration is None or scheduler.given_in("iters"):
            duration, unit = last_step, "iters"
        tokens, earlier, by_tokens = self.train.train_tokens, self.past.earlier_lengths, None
        if tokens and earlier and unit == "samples" and scheduler.lr_decay_samples is None:
            by_tokens = SampleLengths(earlier, self.tokens_per_sample)
            duration = -(-tokens // by_tokens.first)

        def length(phase: str, whole: int) -> int | None:
            fraction = getattr(scheduler, f"{phase}_fraction")
            count: int | None = getattr(scheduler, f"{phase}_{unit}")
            return count if fraction is None else round(fraction * whole)

        stated_decay = length("lr_decay", duration)
        decay = duration if stated_decay is None else max(stated_decay, 1)
        warmup = length("lr_warmup", decay) or 0
        wsd_decay = length("lr_wsd_decay", decay)
        if by_tokens and scheduler.lr_warmup_samples:
            warmup = round(by_tokens.tokens_in(warmup) / by_tokens.first)
        if by_tokens and scheduler.lr_wsd_decay_samples:
            start = by_tokens.samples_in(decay * by_tokens.first) - scheduler.lr_wsd_decay_samples
            wsd_decay = max(1, decay - round(by_tokens.tokens_in(start) / by_tokens.first))
        # A fraction shrinks with the run, so in a short trial run it may end inside the warm-up.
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
        return LRScheduleLengths(unit, warmup, max(decay, warmup + 1), wsd_decay, by_tokens)


def unit_problems(train: TrainConfig, scheduler: SchedulerConfig) -> Iterator[str]:
    """Report scheduler keys in samples with a duration in iterations, and the reverse."""
    if train.train_iters is not None:
        unit, mismatched = "iters", scheduler.given_in("samples")
    elif train.train_samples is not None:
        unit, mismatched = "samples", scheduler.given_in("iters")
    else:
        return
    for key in mismatched:
        phase = key.rpartition("_")[0]
        yield (
            f"scheduler.{key} and train.train_{unit} mix iterations with samples. "
            f"Set {key} to null, and use {phase}_{unit} or {phase}_fraction."
        )
