"""Cross-entropy kernels for some rows of one rank's logits: the statistics and the gradient."""

import torch
from torch import Tensor

from megatron_bridge.engine.kernels.choice import Mode
from megatron_bridge.engine.kernels.compiled import compile_formula

# Not -inf: a shard that holds only padding would compute inf - inf.
_PADDING_LOGIT = -1e30


class EagerLogits:
    """A `[rows, columns]` block of logits, which it may overwrite. It works in place, in fp32.

    Columns from `real` on are padding. `targets` holds each row's target column, which is out of
    range if another tensor-parallel rank has that part of the vocabulary.
    """

    def __init__(self, values: Tensor, targets: Tensor, real: int) -> None:
        self._values = values.float()
        self._shift: Tensor | None = None
        self._values[:, real:] = _PADDING_LOGIT
        self._column, self._is_here = _locate(targets, values.size(1))

    def statistics(self) -> tuple[Tensor, Tensor]:
        """Each row's logsumexp and its target's logit (zero if on another rank), in fp32."""
        target = self._values.gather(1, self._column).where(self._is_here, 0.0)[:, 0]
        shift = self._exponentiate()
        return self._values.sum(1).log_().add_(shift), target

    def gradient(self, logsumexp: Tensor, softmax_scale: Tensor, target_scale: Tensor) -> Tensor:
        """`softmax_scale * softmax - target_scale * one_hot`. `statistics` need not come first."""
        shift = self._exponentiate()
        self._values.mul_((softmax_scale * (shift - logsumexp).exp_())[:, None])
        return self._values.scatter_add_(1, self._column, -target_scale[:, None] * self._is_here)

    def _exponentiate(self) -> Tensor:
        if self._shift is None:
            self._shift = self._values.amax(1)
            self._values.sub_(self._shift[:, None]).exp_()
        return self._shift


class CompiledLogits:
    """The same interface. It reads the logits at most three times, and writes the gradient once."""

    def __init__(self, values: Tensor, targets: Tensor, real: int) -> None:
        self._given = values, targets, real

    def statistics(self) -> tuple[Tensor, Tensor]:
        return _statistics(*self._given)

    def gradient(self, logsumexp: Tensor, softmax_scale: Tensor, target_scale: Tensor) -> Tensor:
        return _gradient(*self._given, logsumexp, softmax_scale, target_scale)


LOGITS: dict[Mode, type[EagerLogits | CompiledLogits]] = {
    "eager": EagerLogits,
    "compiled": CompiledLogits,
}


class SoftCappedLogits:
    """The same interface for `cap * tanh(values / cap)`, with the gradient of the `values`."""

    def __init__(self, values: Tensor, targets: Tensor, real: int, cap: float, mode: Mode) -> None:
        self._tanh = values.float().div_(cap).tanh_()
        self._capped = LOGITS[mode](self._tanh * cap, targets, real)

    def statistics(self) -> tuple[Tensor, Tensor]:
        return self._capped.statistics()

    def gradient(self, logsumexp: Tensor, softmax_scale: Tensor, target_scale: Tensor) -> Tensor:
        slopes = self._tanh.square_().neg_().add_(1)
        return self._capped.gradient(logsumexp, softmax_scale, target_scale).mul_(slopes)


Logits = EagerLogits | CompiledLogits | SoftCappedLogits


def _locate(targets: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    return targets.clamp(0, columns - 1)[:, None], ((targets >= 0) & (targets < columns))[:, None]


def _without_padding(values: Tensor, real: int) -> Tensor:
    if real >= values.size(1):
        return values.float()
    columns = torch.arange(values.size(1), device=values.device, dtype=torch.int32)
    return values.float().where(columns < real, _PADDING_LOGIT)


@compile_formula
def _statistics(values: Tensor, targets: Tensor, real: int) -> tuple[Tensor, Tensor]:
    logits = _without_padding(values, real)
    column, is_here = _locate(targets, values.size(1))
    shift = logits.amax(1, keepdim=True)
    logsumexp = (logits - shift).exp().sum(1).log() + shift[:, 0]
    return logsumexp, values.gather(1, column).float().where(is_here, 0.0)[:, 0]


@compile_formula
def _gradient(
    values: Tensor,
    targets: Tensor,
    real: int,
    logsumexp: Tensor,
    softmax_scale: Tensor,
    target_scale: Tensor,
) -> Tensor:
    softmax = (_without_padding(values, real) - logsumexp[:, None]).exp()
    columns = torch.arange(values.size(1), device=values.device, dtype=torch.int32)
    at_target = target_scale[:, None].where(columns == targets.int()[:, None], 0.0)
    return (softmax * softmax_scale[:, None] - at_target).to(values.dtype)
