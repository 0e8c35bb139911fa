"""Events of a whole step. All ranks get them, with the same values."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from megatron_bridge.core.events.base import Event
from megatron_bridge.core.names import matching


@dataclass(frozen=True, kw_only=True)
class _StepEvent(Event):
    per_step = True
    step: int
    """Counted from 1."""


@dataclass(frozen=True, kw_only=True)
class StepStart(_StepEvent):
    """A step begins."""

    sample_ids: tuple[int, ...]
    """The samples of the whole global batch, in order."""


@dataclass(frozen=True, kw_only=True)
class GradientsReady(_StepEvent):
    """The gradients are reduced, unscaled and finite, and not yet clipped."""

    loss: float
    """The mean over the global batch's tokens, with any added terms."""
    grad_norm: float
    """Of the whole model's gradients."""
    _norms: Mapping[str, float] = field(repr=False)
    _skip: Callable[[str], None] = field(repr=False)

    def norms(self, pattern: str = "*") -> dict[str, float]:
        """The gradient norm of each whole parameter that matches a glob; 0 if it is frozen."""
        return {name: self._norms[name] for name in matching(pattern, self._norms, "parameter")}

    def skip(self, reason: str) -> None:
        """Have all ranks leave this update out."""
        self._skip(reason)


@dataclass(frozen=True, kw_only=True)
class WeightsUpdated(_StepEvent):
    """The update was applied."""

    lr: float
    """The learning rate that it was made with."""


@dataclass(frozen=True, kw_only=True)
class UpdateSkipped(_StepEvent):
    """The update was left out: the batch is consumed, but the weights, optimizer and schedule are
    as they were.
    """

    reason: str
    """What a hook gave to `skip`, or that the gradients were not finite."""


@dataclass(frozen=True, kw_only=True)
class StepEnd(_StepEvent):
    """A step is over. The ranks agree on their requests next."""

    closing = True
    loss: float
    """The mean over the global batch's tokens, with any added terms."""
    grad_norm: float
    """Before clipping. It may be infinite or NaN, and the update is then skipped."""
    loss_scale: float
    """The factor that this step's loss was scaled by: 1 except in fp16."""
    skipped: bool
    """Whether the update was left out."""
    is_last: bool
    """Whether the step completes the recipe's duration. `LastStep` also covers a stop."""


@dataclass(frozen=True, kw_only=True)
class MetricsReady(_StepEvent):
    """A step's metrics are complete. After an evaluation no `every` hides it."""

    metrics: Mapping[str, float]
    """The step's line of `metrics.jsonl`. After an evaluation outside a step it has no `loss`."""


@dataclass(frozen=True, kw_only=True)
class PhaseStart(Event):
    """A named part of the work begins."""

    per_step = True
    name: str
    """`data`, `forward_backward` (with `gradient_sync` inside), `update`, `evaluation`, `save`,
    `load`, `export` or `trace`.
    """


@dataclass(frozen=True, kw_only=True)
class PhaseEnd(Event):
    """A named part of the work is over."""

    per_step = True
    closing = True
    name: str
    """As in its `PhaseStart`."""
