"""The recipe's `optimizer` section."""

from typing import Literal, Self

from pydantic import model_validator

from megatron_bridge.config.sections.base import NonNegative, Positive, Probability, Section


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
