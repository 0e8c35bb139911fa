"""The recipe's `optimizer` section."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from megatron_bridge.config.sections.base import (
    Fraction,
    NonNegative,
    Positive,
    Probability,
    Section,
    keys_given,
)
from megatron_bridge.config.units import Count, PositiveCount
from megatron_bridge.errors import refuse


class ParameterGroup(Section):
    """Settings for some of the parameters."""

    match: str
    """A glob over parameter names, such as `decoder.layers.*.mlp.*`."""
    lr_mult: NonNegative = 1.0
    """Multiplies the learning rate of the parameters that match."""
    weight_decay: NonNegative | None = None
    """In place of the optimizer's. It applies to all that match, norms and biases included."""


class OptimizerConfig(Section):
    name: Literal["adamw"] = "adamw"
    """The algorithm. It is fused, and its state is sharded as `parallel.shard` says."""
    lr: NonNegative = 4e-4
    """The peak learning rate."""
    min_lr: NonNegative = 0.0
    """The learning rate at which the decay ends. At most `lr`."""
    betas: tuple[Probability, Probability] = (0.9, 0.95)
    """The decay rates of Adam's first and second moments, each below 1."""
    eps: Positive = 1e-8
    """Added to Adam's denominator."""
    weight_decay: NonNegative = 0.1
    """Decoupled weight decay. It spares norms and biases."""
    clip_grad: NonNegative = 1.0
    """The largest norm of the whole gradient. 0 switches clipping off."""
    groups: tuple[ParameterGroup, ...] = ()
    """Other settings for some parameters. The first group that matches one counts."""

    @model_validator(mode="after")
    def _rate_falls(self) -> Self:
        if self.min_lr > self.lr:
            raise ValueError(f"min_lr ({self.min_lr}) is above lr ({self.lr}). Lower min_lr.")
        return self


STYLE_SPELLINGS = {"wsd": "WSD", "inverse_square_root": "inverse-square-root"}
_STRETCHES = ("lr_warmup", "lr_decay", "lr_wsd_decay")


def read_style(written: object) -> object:
    return STYLE_SPELLINGS.get(written, written) if isinstance(written, str) else written


class SchedulerConfig(Section):
    """Each length takes one key, and all count either iterations or samples."""

    lr_decay_style: Annotated[
        Literal["constant", "linear", "cosine", "inverse-square-root", "WSD"],
        BeforeValidator(read_style),
    ] = "cosine"
    """How the rate falls after the warm-up. `WSD` holds it until a final decay."""
    lr_warmup_iters: Count | None = None
    """The length of a linear rise from 0, in updates. Without any length there is no warm-up."""
    lr_warmup_samples: Count | None = None
    """The warm-up's length in samples."""
    lr_warmup_fraction: Probability | None = None
    """The warm-up's length as a share of the decay's, below 1."""
    lr_decay_iters: PositiveCount | None = None
    """The updates after which the rate reaches `min_lr`, counted from the run's start. Without any
    length it is at the run's end."""
    lr_decay_samples: PositiveCount | None = None
    """The decay's length in samples, counted from the run's start."""
    lr_decay_fraction: Annotated[Fraction, Field(gt=0)] | None = None
    """The decay's length as a share of the run, up to 1."""
    lr_wsd_decay_iters: PositiveCount | None = None
    """The length in updates of `WSD`'s final decay, which ends where the whole decay does. `WSD`
    needs this length, and other styles refuse it."""
    lr_wsd_decay_samples: PositiveCount | None = None
    """The final decay's length in samples."""
    lr_wsd_decay_fraction: Annotated[Fraction, Field(gt=0)] | None = None
    """The final decay's length as a share of the whole decay's, up to 1."""
    lr_wsd_decay_style: Literal["linear", "cosine", "exponential", "minus_sqrt"] = "linear"
    """How the rate falls in `WSD`'s final decay."""

    def given_in(self, unit: Literal["iters", "samples"]) -> list[str]:
        return keys_given(self, *(f"{stretch}_{unit}" for stretch in _STRETCHES))

    def given_for(self, stretch: str) -> list[str]:
        return keys_given(self, *(f"{stretch}_{unit}" for unit in ("iters", "samples", "fraction")))

    @model_validator(mode="after")
    def _lengths_agree(self) -> Self:
        problems = [
            f"{' and '.join(given)} give the same length. Keep one, and set the rest to null."
            for stretch in _STRETCHES
            if len(given := self.given_for(stretch)) > 1
        ]
        iters, samples = self.given_in("iters"), self.given_in("samples")
        if iters and samples and not problems:
            problems.append(
                f"{iters[0]} counts iterations but {samples[0]} counts samples. Use one unit."
            )
        wsd = self.given_for("lr_wsd_decay")
        if self.lr_decay_style == "WSD" and not wsd:
            problems.append(
                "WSD needs the length of its final decay. "
                "Set lr_wsd_decay_iters, lr_wsd_decay_samples or lr_wsd_decay_fraction."
            )
        if self.lr_decay_style != "WSD" and wsd:
            problems.append(f"{wsd[0]} needs lr_decay_style: WSD. Set that, or remove it.")
        refuse(problems)
        return self
