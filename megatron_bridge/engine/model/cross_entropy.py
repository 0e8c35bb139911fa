"""The output layer fused with vocabulary-parallel cross-entropy, computed in chunks of rows.

The logits of a whole microbatch, usually the largest tensor of a step, are never materialized.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megatron_bridge.core.shapes import rows_per_chunk
from megatron_bridge.engine.compat import versions
from megatron_bridge.engine.kernels.choice import Kernels
from megatron_bridge.engine.kernels.gradient_buffers import gradient_buffer
from megatron_bridge.engine.kernels.linear import add_weight_gradient, gemm, weight_gradient
from megatron_bridge.engine.kernels.logits import LOGITS, Logits, SoftCappedLogits


@dataclass(frozen=True)
class OutputLayer:
    """This rank's rows of the output weight and bias. Rows from `vocab_size` on are padding.

    `hidden` is `[sequence, batch, features]`, as Megatron's layers give it. All else is
    `[batch, sequence]`. Every method is a collective of the tensor-parallel `group`.
    """

    weight: Tensor
    vocab_size: int
    group: Any
    bias: Tensor | None = None
    kernels: Kernels = field(default_factory=Kernels)
    softcap: float | None = None

    def token_losses(self, hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's loss and logsumexp. Their backward pass computes the logits again."""
        losses, logsumexp = _token_losses(
            self._rows(hidden), self.weight, self.bias, _flat(labels), self
        )
        return losses.view(hidden.shape[:2]).T, logsumexp.view(hidden.shape[:2]).T

    def loss_sum(
        self,
        hidden: Tensor,
        labels: Tensor,
        mask: Tensor,
        known: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The sum of the losses under `mask`, and each token's loss, detached.

        It takes three matmuls instead of four. If `known` is the result of `token_losses`, it needs
        no collective, and the losses are the same bit for bit.
        """
        # Gradients computed in the forward pass would lack the loss scale that fp16 needs.
        if hidden.dtype == torch.float16 or not torch.is_grad_enabled():
            losses, _ = known or self.token_losses(hidden, labels)
            return masked_sum(losses, mask), losses.detach()
        flat = None if known is None else [_flat(each.detach()) for each in known]
        rows, labels, mask = self._rows(hidden), _flat(labels), _flat(mask.float())
        total, losses = _loss_sum(rows, self.weight, self.bias, labels, mask, self, flat)
        return total, losses.view(hidden.shape[:2]).T

    def logits(self, hidden: Tensor) -> Tensor:
        """All the logits, in fp32."""
        local = F.linear(self._rows(hidden), self.weight, self.bias).view(*hidden.shape[:2], -1)
        whole: Tensor = tensor_parallel.gather_from_tensor_model_parallel_region(local, self.group)
        return self._capped(whole[..., : self.vocab_size].transpose(0, 1).float())

    def mean_logit(self, hidden: Tensor) -> Tensor:
        """Each token's mean logit over the vocabulary, from the sum of the weight's rows."""
        real = max(0, self.vocab_size - self.group.rank() * len(self.weight))
        if self.softcap:  # not linear, so it takes the logits, which are recomputed chunk by chunk
            size = rows_per_chunk(len(self.weight), hidden.device.type, "eager")
            total_of = functools.partial(checkpoint, self._sum_of_logits, use_reentrant=False)
            mine = torch.cat([total_of(rows, real) for rows in self._rows(hidden).split(size)])
        else:
            mine = self._rows(hidden).float() @ self.weight[:real].sum(0, dtype=torch.float32)
            if self.bias is not None:
                mine = mine + self.bias[:real].sum(dtype=torch.float32)
        total: Tensor = tensor_parallel.reduce_from_tensor_model_parallel_region(mine, self.group)
        return total.view(hidden.shape[:2]).T / self.vocab_size

    def _sum_of_logits(self, rows: Tensor, real: int) -> Tensor:
        return self._capped(F.linear(rows, self.weight, self.bias)[:, :real].float()).sum(1)

    def _capped(self, logits: Tensor) -> Tensor:
        return self.softcap * (logits / self.softcap).tanh() if self.softcap else logits

    def _rows(self, hidden: Tensor) -> Tensor:
        shared: Tensor = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, self.group)
        return shared.flatten(0, 1)


def masked_sum(values: Tensor, mask: Tensor) -> Tensor:
    """Sum `values * mask`. A value where the mask is zero adds nothing, even if it is NaN."""
    return (values.where(mask != 0, 0.0) * mask).sum()


def _flat(per_token: Tensor) -> Tensor:
    return per_token.T.reshape(-1)


def _chunks(layer: OutputLayer, hidden: Tensor, labels: Tensor) -> Iterator[tuple[slice, Logits]]:
    """This rank's logits, for some of the rows at a time."""
    width, mode = len(layer.weight), layer.kernels.loss
    first = layer.group.rank() * width
    size = rows_per_chunk(width, hidden.device.type, mode)
    real = min(width, max(0, layer.vocab_size - first))
    targets = labels - first
    kind: Callable[[Tensor, Tensor, int], Logits] = LOGITS[mode]
    if layer.softcap:
        kind = functools.partial(SoftCappedLogits, cap=layer.softcap, mode=mode)
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        # No variable holds the logits, so that the caller can free them before the next chunk.
        yield rows, kind(gemm(hidden[rows], layer.weight, layer.bias), targets[rows], real)


def _losses(logits: Logits, group: Any) -> tuple[Tensor, Tensor]:
    """Each row's loss and logsumexp, over the whole vocabulary."""
    logsumexp, target = logits.statistics()
    if (ranks := group.size()) > 1:
        parts = target.new_empty(ranks, 2, len(target))
        versions.all_gather_single(parts.view(-1), torch.cat([logsumexp, target]), group=group)
        logsumexp, target = parts[:, 0].logsumexp(0), parts[:, 1].sum(0)
    return logsumexp - target, logsumexp


class _Gradients:
    """Collects the gradients of the inputs from those of the logits, chunk by chunk."""

    def __init__(self, layer: OutputLayer, hidden: Tensor, needed: tuple[bool, ...]) -> None:
        self._layer, self._hidden = layer, hidden
        weight = layer.weight
        self.hidden = torch.empty_like(hidden) if needed[0] else None
        self.weight: Tensor | None = None
        """In fp32 once there is more than one chunk to add up."""
        self._needs_weight = needed[1]
        self.bias = weight.new_zeros(len(weight), dtype=torch.float32) if needed[2] else None

    def add(self, rows: slice, grad_logits: Tensor) -> None:
        hidden = self._hidden[rows]
        if self.bias is not None:
            self.bias.add_(grad_logits.sum(0, dtype=torch.float32))
        grad_logits = grad_logits.to(hidden.dtype)
        if self.hidden is not None:
            self.hidden[rows] = gemm(grad_logits, self._layer.weight.T)
        if self.weight is not None and self._layer.kernels.weight_gradients == "in_place":
            self.weight = self.weight.float()
            add_weight_gradient(self.weight, grad_logits, hidden)
        elif self.weight is not None:
            self.weight = self.weight.float().add_(weight_gradient(grad_logits, hidden))
        elif self._needs_weight:
            self.weight = weight_gradient(grad_logits, hidden)


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        layer: OutputLayer,
    ) -> tuple[Tensor, Tensor]:
        parts = []
        for _, logits in _chunks(layer, hidden, labels):
            parts.append(_losses(logits, layer.group))
            del logits  # before the next chunk's are made
        losses, logsumexp = map(torch.cat, zip(*parts, strict=True))
        ctx.layer = layer
        ctx.save_for_backward(hidden, weight, labels, logsumexp)
        return losses, logsumexp

    @staticmethod
    def backward(ctx: Any, grad_losses: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        hidden, _, labels, logsumexp = ctx.saved_tensors
        gradients = _Gradients(ctx.layer, hidden, ctx.needs_input_grad)
        scale = grad_losses + grad_lse
        for rows, logits in _chunks(ctx.layer, hidden, labels):
            gradients.add(rows, logits.gradient(logsumexp[rows], scale[rows], grad_losses[rows]))
            del logits
        return gradients.hidden, gradients.weight, gradients.bias, None, None


class _LossSum(torch.autograd.Function):
    """Computes the gradients in the forward pass. The backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        mask: Tensor,
        layer: OutputLayer,
        known: list[Tensor] | None,
    ) -> tuple[Tensor, Tensor]:
        gradients = _Gradients(layer, hidden, ctx.needs_input_grad)
        parts = []
        for rows, logits in _chunks(layer, hidden, labels):
            if known is None:
                losses, logsumexp = _losses(logits, layer.group)
            else:
                losses, logsumexp = (each[rows] for each in known)
            gradients.add(rows, logits.gradient(logsumexp, mask[rows], mask[rows]))
            parts.append(losses)
            del logits
        ctx.gradients = gradients.hidden, gradients.weight, gradients.bias
        ctx.weight = weight
        losses = torch.cat(parts)
        ctx.mark_non_differentiable(losses)
        return masked_sum(losses, mask), losses

    @staticmethod
    def backward(ctx: Any, factor: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight, grad_bias = ctx.gradients
        del ctx.gradients
        if grad_weight is not None and (total := gradient_buffer(ctx.weight)) is not None:
            total.addcmul_(grad_weight, factor)
            grad_weight = None
        gradients = grad_hidden, grad_weight, grad_bias
        scaled = [None if each is None else each.mul_(factor) for each in gradients]
        return *scaled, None, None, None, None


_token_losses: Callable[..., tuple[Tensor, Tensor]] = _TokenLosses.apply
_loss_sum: Callable[..., tuple[Tensor, Tensor]] = _LossSum.apply
