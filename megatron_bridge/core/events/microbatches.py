"""Events of one microbatch, on the ranks that work on it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from megatron_bridge.core.events.base import Event
from megatron_bridge.core.events.steps import _StepEvent
from megatron_bridge.core.precision import Operand

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_bridge.config.sections.base import Split
    from megatron_bridge.core.batch import Batch, Predictions


@dataclass(frozen=True, kw_only=True)
class _MicrobatchEvent(_StepEvent):
    microbatch: int
    """Among this rank's in this step, from 0."""
    chunk: int
    """Which of this rank's `vpp` pieces of the model, from 0."""


@dataclass(frozen=True, kw_only=True)
class ForwardStart(_MicrobatchEvent):
    """A training microbatch is about to enter a chunk."""

    batch: Batch
    """To read or edit. Each chunk has its own copy, so make the same edit on all of them."""


@dataclass(frozen=True, kw_only=True)
class ModuleOutput(_MicrobatchEvent):
    """A module that matches the hook's `modules` has run. Recomputation does not repeat it."""

    name: str
    """The module's, which does not depend on the layout."""
    output: Tensor
    """Detached and not to be changed. In the layers it is `[seq_length, samples, features]`."""
    sample_axis: int
    """1 in Megatron's layers. 0 in its embedding tables and, by convention, in a plain module."""
    batch: Batch
    """The microbatch."""


@dataclass(frozen=True, kw_only=True)
class TensorQuantized(_StepEvent):
    """A linear layer in FP8 or FP4 has used a tensor, in a training microbatch.

    Recomputation does not repeat it. The tensors are detached, and are this rank's slices.
    """

    name: str
    """The linear layer's name."""
    operand: Operand
    """`input`, `weight`, or the `gradient` of the layer's output."""
    values: Tensor
    """A matrix in fp32, not to be changed. An input or a gradient has a row for each token."""
    rounded: Tensor
    """What is left of `values` in the layer's format, with the scaling undone."""
    scales: Tensor
    """The factor that took each block into the format's range, or 0 if the block became zeros."""


@dataclass(frozen=True, kw_only=True)
class _Predictions(Event):
    batch: Batch
    """The microbatch."""
    token_losses: Tensor
    """The recipe's loss at each token, by default its cross-entropy, before the mask."""
    _predictions: Predictions = field(repr=False)

    @property
    def logsumexp(self) -> Tensor:
        """Of each token's logits, `[samples, seq_length]`."""
        return self._predictions.logsumexp()

    @property
    def outputs(self) -> Mapping[str, Tensor]:
        """What the model returned, by name. The built-in ones give `hidden`."""
        return self._predictions.outputs

    def logits(self) -> Tensor:
        """All the logits, `[samples, seq_length, vocabulary]`, which training never holds.

        A collective: with tensor parallelism, call it on every rank that gets this event.
        """
        return self._predictions.logits()


@dataclass(frozen=True, kw_only=True)
class LossComputed(_Predictions, _MicrobatchEvent):
    """A training microbatch has its losses. On the last pipeline stage only."""

    _add_loss: Callable[[str, Tensor, float], None] = field(repr=False)

    def add_loss(self, name: str, per_token: Tensor, weight: float = 1.0) -> None:
        """Add `weight * per_token` to the loss, under the mask, and log it as `loss/<name>`."""
        self._add_loss(name, per_token, weight)


@dataclass(frozen=True, kw_only=True)
class LossReady(_MicrobatchEvent):
    """A training microbatch's loss is final. On the last pipeline stage only.

    Unlike `LossComputed`, it costs a subscriber no matrix product.
    """

    batch: Batch
    """The microbatch."""
    token_losses: Tensor
    """The cross-entropy of each token, `[samples, seq_length]`, before the mask. Detached."""


@dataclass(frozen=True, kw_only=True)
class ForwardEnd(_MicrobatchEvent):
    """A training microbatch has left a chunk."""

    closing = True
    batch: Batch
    """The microbatch."""


@dataclass(frozen=True, kw_only=True)
class BackwardStart(_MicrobatchEvent):
    """A microbatch's backward pass through a chunk begins."""


@dataclass(frozen=True, kw_only=True)
class BackwardEnd(_MicrobatchEvent):
    """A microbatch's backward pass through a chunk is over."""

    closing = True


@dataclass(frozen=True, kw_only=True)
class EvalBatchEnd(_Predictions):
    """An evaluation microbatch has its losses. On the last pipeline stage only."""

    closing = True
    split: Split
    """`train`, `valid` or `test`."""
    weights: str
    """`live`, or the name of the parameter state that stands in for the weights."""
