"""The recipe's `optimizer` and `scheduler` sections: AdamW, the learning rate and its schedule."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from megatron_bridge import limits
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
    """A parameter group: a different learning rate or weight decay for some parameters."""

    match: str
    """A glob over parameter names, such as `decoder.layers.*.mlp.*`."""
    lr_mult: NonNegative = 1.0
    """Multiplies the learning rate of the parameters that match."""
    weight_decay: NonNegative | None = None
    """Overrides `optimizer.weight_decay` for every match, including norms and biases."""


class OptimizerConfig(Section):
    name: Literal["adamw"] = "adamw"
    """Fused AdamW. `parallel.shard` can shard its state (the distributed optimizer, ZeRO-1)."""
    lr: NonNegative = 4e-4
    """The peak learning rate, reached at the end of the warm-up."""
    min_lr: NonNegative = 0.0
    """The learning rate at the end of the decay. At most `lr`."""
    betas: tuple[Probability, Probability] = (0.9, 0.95)
    """Adam's beta1 and beta2, the decay rates of the first and second moments. Each is below 1."""
    eps: Positive = 1e-8
    """Adam's epsilon, which is added to the denominator."""
    weight_decay: NonNegative = 0.1
    """Decoupled weight decay. It is not applied to norms and biases."""
    clip_grad: NonNegative = 1.0
    """Gradient clipping: the maximum global gradient norm. 0 turns clipping off."""
    groups: tuple[ParameterGroup, ...] = ()
    """Parameter groups with their own learning-rate multiplier or weight decay. A parameter belongs
    to the first group that matches it."""

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        limits.GROUPS.check(len(self.groups), "groups")
        if self.min_lr > self.lr:
            raise ValueError(f"min_lr ({self.min_lr}) is above lr ({self.lr}). Lower min_lr.")
        return self


STYLE_SPELLINGS = {"wsd": "WSD", "inverse_square_root": "inverse-square-root"}
_PHASES = ("lr_warmup", "lr_decay", "lr_wsd_decay")


def read_style(written: object) -> object:
    return STYLE_SPELLINGS.get(written, written) if isinstance(written, str) else written


class SchedulerConfig(Section):
    """The learning-rate schedule. Set each length by one key, and do not mix iters and samples."""

    lr_decay_style: Annotated[
        Literal["constant", "linear", "cosine", "inverse-square-root", "WSD"],
        BeforeValidator(read_style),
    ] = "cosine"
    """The learning-rate decay. `WSD` (warmup-stable-decay) is constant until a final decay."""
    lr_warmup_iters: Count | None = None
    """The length in updates of a linear learning-rate warm-up from 0. By default there is none."""
    lr_warmup_samples: Count | None = None
    """The warm-up length in samples."""
    lr_warmup_fraction: Probability | None = None
    """The warm-up length as a fraction of the decay length, below 1."""
    lr_decay_iters: PositiveCount | None = None
    """The decay length: the number of updates from the start of the run until the learning rate
    reaches `min_lr`. If no decay length is set, it is the whole run."""
    lr_decay_samples: PositiveCount | None = None
    """The decay length in samples, counted from the start of the run."""
    lr_decay_fraction: Annotated[Fraction, Field(gt=0)] | None = None
    """The decay length as a fraction of the run, up to 1."""
    lr_wsd_decay_iters: PositiveCount | None = None
    """The length of WSD's final decay (cooldown) in updates. It ends at the decay length. `WSD`
    requires a final-decay length, and other styles refuse one."""
    lr_wsd_decay_samples: PositiveCount | None = None
    """The length of WSD's final decay in samples."""
    lr_wsd_decay_fraction: Annotated[Fraction, Field(gt=0)] | None = None
    """The length of WSD's final decay as a fraction of the decay length, up to 1."""
    lr_wsd_decay_style: Literal["linear", "cosine", "exponential", "minus_sqrt"] = "linear"
    """The shape of WSD's final decay."""

    def given_in(self, unit: Literal["iters", "samples"]) -> list[str]:
        return keys_given(self, *(f"{phase}_{unit}" for phase in _PHASES))

    def given_for(self, phase: str) -> list[str]:
        return keys_given(self, *(f"{phase}_{unit}" for unit in ("iters", "samples", "fraction")))

    @model_validator(mode="after")
    def _lengths_agree(self) -> Self:
        problems = [
            f"{' and '.join(given)} give the same length. Keep one, and set the rest to null."
            for phase in _PHASES
            if len(given := self.given_for(phase)) > 1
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
