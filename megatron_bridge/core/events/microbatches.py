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
class BatchReady(Event):
    """A microbatch is loaded, for training or for an evaluation, and has not entered the model.

    Every rank that holds the microbatch gets it once, and must make the same edit.
    """

    per_step = True
    step: int
    """The step's number, counted from 1. In an evaluation, the number of steps so far."""
    batch: Batch
    """The microbatch, to read or edit. Every chunk and every later event sees the edit."""
    training: bool
    """False in an evaluation, also in one of the `train` split."""
    split: Split
    """`train`, `valid` or `test`."""
    _seeds: Callable[[], tuple[int, ...]] = field(repr=False)

    @property
    def seeds(self) -> tuple[int, ...]:
        """A seed for each row, for a random edit that is the same in every layout."""
        return self._seeds()


@dataclass(frozen=True, kw_only=True)
class _MicrobatchEvent(_StepEvent):
    microbatch: int
    """The index of this rank's microbatch (gradient accumulation step) in the step, from 0."""
    chunk: int
    """The index of this rank's model chunk (virtual pipeline stage), from 0."""


@dataclass(frozen=True, kw_only=True)
class ForwardStart(_MicrobatchEvent):
    """A training microbatch's forward pass through a model chunk is about to begin."""

    batch: Batch
    """The microbatch, to read or edit. Each chunk has its own copy, so edit all of them alike."""


@dataclass(frozen=True, kw_only=True)
class ModuleOutput(_MicrobatchEvent):
    """A module that matches the hook's `modules` has run its forward pass.

    Activation checkpointing does not emit it again when it recomputes the module.
    """

    name: str
    """The module's name, which is the same in every layout."""
    output: Tensor
    """Detached and read-only. In the transformer layers it is `[seq_length, samples, features]`."""
    sample_axis: int
    """The batch dimension of `output`: 1 in Megatron's layers, and 0 in its embedding tables and,
    by convention, in a plain module."""
    batch: Batch
    """The microbatch."""
    _add_loss: Callable[[str, Callable[[Tensor], Tensor], float], None] = field(repr=False)

    def add_loss(self, name: str, fn: Callable[[Tensor], Tensor], weight: float = 1.0) -> None:
        """Add the auxiliary loss `weight * fn(output)`, under the loss mask. Logs `loss/<name>`.

        `fn` is called at once. It gets the whole output with its gradient, as `[samples,
        seq_length, features]` in every layout, and returns `[samples, seq_length]`.
        """
        self._add_loss(name, fn, weight)


@dataclass(frozen=True, kw_only=True)
class TensorQuantized(_StepEvent):
    """An FP8 or FP4 linear layer has quantised a tensor in a training microbatch.

    Activation checkpointing does not emit it again. The tensors are this rank's shards, detached.
    """

    name: str
    """The linear layer's name."""
    operand: Operand
    """`input`, `weight`, or the `gradient` of the layer's output."""
    values: Tensor
    """The unquantised fp32 matrix, read-only. An input or a gradient has one row per token."""
    rounded: Tensor
    """`values` after quantisation and dequantisation."""
    scales: Tensor
    """The factor that scaled each block into the format's range, or 0 if the block became zeros."""


@dataclass(frozen=True, kw_only=True)
class _Predictions(Event):
    batch: Batch
    """The microbatch."""
    token_losses: Tensor
    """The recipe's loss per token, by default the cross-entropy, before the loss mask."""
    _predictions: Predictions = field(repr=False)

    @property
    def logsumexp(self) -> Tensor:
        """The logsumexp of each token's logits, `[samples, seq_length]`."""
        return self._predictions.logsumexp()

    @property
    def outputs(self) -> Mapping[str, Tensor]:
        """The model's outputs by name. The built-in models return `hidden`."""
        return self._predictions.outputs

    def logits(self) -> Tensor:
        """The full logits, `[samples, seq_length, vocabulary]`, which training never materialises.

        With tensor parallelism this is a collective: call it on every rank that gets this event.
        """
        return self._predictions.logits()


@dataclass(frozen=True, kw_only=True)
class LossComputed(_Predictions, _MicrobatchEvent):
    """A training microbatch's loss is computed, and can be added to. Last pipeline stage only."""

    _add_loss: Callable[[str, Tensor, float], None] = field(repr=False)

    def add_loss(self, name: str, per_token: Tensor, weight: float = 1.0) -> None:
        """Add the auxiliary loss `weight * per_token`, under the loss mask. Logs `loss/<name>`."""
        self._add_loss(name, per_token, weight)


@dataclass(frozen=True, kw_only=True)
class LossReady(_MicrobatchEvent):
    """A training microbatch's loss is final. Last pipeline stage only.

    Subscribing to it costs no extra GEMM, unlike subscribing to `LossComputed`.
    """

    batch: Batch
    """The microbatch."""
    token_losses: Tensor
    """The recipe's loss per token, by default the cross-entropy, before the loss mask. Detached."""


@dataclass(frozen=True, kw_only=True)
class ForwardEnd(_MicrobatchEvent):
    """A training microbatch's forward pass through a model chunk is over."""

    closing = True
    batch: Batch
    """The microbatch."""


@dataclass(frozen=True, kw_only=True)
class BackwardStart(_MicrobatchEvent):
    """A microbatch's backward pass through a model chunk begins."""


@dataclass(frozen=True, kw_only=True)
class BackwardEnd(_MicrobatchEvent):
    """A microbatch's backward pass through a model chunk is over."""

    closing = True


@dataclass(frozen=True, kw_only=True)
class EvalBatchEnd(_Predictions):
    """An evaluation microbatch's loss is computed. Last pipeline stage only."""

    closing = True
    split: Split
    """`train`, `valid` or `test`."""
    weights: str
    """The weights being evaluated: `live`, or the name of a parameter state such as `ema`."""
