"""Cross-entropy over some rows of one rank's logits: its statistics, and its gradient."""

from typing import Protocol

import torch
from torch import Tensor

from megatron_bridge.engine.kernels.choice import Mode
from megatron_bridge.engine.kernels.compiled import compile_formula

# Not -inf: a shard that holds only padding would compute inf - inf.
_PADDING_LOGIT = -1e30


class Logits(Protocol):
    """Of `[rows, columns]`, in the model's type, which it may overwrite.

    Columns from `real` on are padding. `targets` has a column for each row, which lies outside
    these logits where another rank has it.
    """

    def __init__(self, values: Tensor, targets: Tensor, real: int) -> None: ...

    def statistics(self) -> tuple[Tensor, Tensor]:
        """Each row's logsumexp, and its target's logit or else zero. In fp32."""

    def gradient(self, logsumexp: Tensor, of_softmax: Tensor, of_target: Tensor) -> Tensor:
        """`of_softmax * softmax - of_target * one_hot`, whether or not `statistics` came first."""


class EagerLogits:
    """Works in place on one copy in fp32."""

    def __init__(self, values: Tensor, targets: Tensor, real: int) -> None:
        self._values = values.float()
        self._shift: Tensor | None = None
        self._values[:, real:] = _PADDING_LOGIT
        self._column, self._is_here = _locate(targets, values.size(1))

    def statistics(self) -> tuple[Tensor, Tensor]:
        target = self._values.gather(1, self._column).where(self._is_here, 0.0)[:, 0]
        shift = self._exponentiate()
        return self._values.sum(1).log_().add_(shift), target

    def gradient(self, logsumexp: Tensor, of_softmax: Tensor, of_target: Tensor) -> Tensor:
        shift = self._exponentiate()
        self._values.mul_((of_softmax * (shift - logsumexp).exp_())[:, None])
        return self._values.scatter_add_(1, self._column, -of_target[:, None] * self._is_here)

    def _exponentiate(self) -> Tensor:
        if self._shift is None:
            self._shift = self._values.amax(1)
            self._values.sub_(self._shift[:, None]).exp_()
        return self._shift


class CompiledLogits:
    """Reads the logits as they are, three times at most, and writes their gradient once."""

    def __init__(self, values: Tensor, targets: Tensor, real: int) -> None:
        self._given = values, targets, real

    def statistics(self) -> tuple[Tensor, Tensor]:
        return _statistics(*self._given)

    def gradient(self, logsumexp: Tensor, of_softmax: Tensor, of_target: Tensor) -> Tensor:
        return _gradient(*self._given, logsumexp, of_softmax, of_target)


LOGITS: dict[Mode, type[Logits]] = {"eager": EagerLogits, "compiled": CompiledLogits}


def _locate(targets: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    return targets.clamp(0, columns - 1)[:, None], ((targets >= 0) & (targets < columns))[:, None]


def _without_padding(values: Tensor, real: int) -> Tensor:
    if real >= values.size(1):
        return values.float()
    columns = torch.arange(values.size(1), device=values.device, dtype=torch.int32)
    return values.float().where(columns < real, _PADDING_LOGIT)


@compile_formula
def _statistics(values: Tensor, targets: Tensor, real: int) -> tuple[Tensor, Tensor]:
    logits, (column, is_here) = _without_padding(values, real), _locate(targets, values.size(1))
    shift = logits.amax(1, keepdim=True)
    logsumexp = (logits - shift).exp().sum(1).log() + shift[:, 0]
    return logsumexp, values.gather(1, column).float().where(is_here, 0.0)[:, 0]


@compile_formula
def _gradient(
    values: Tensor,
    targets: Tensor,
    real: int,
    logsumexp: Tensor,
    of_softmax: Tensor,
    of_target: Tensor,
) -> Tensor:
    softmax = (_without_padding(values, real) - logsumexp[:, None]).exp()
    columns = torch.arange(values.size(1), device=values.device, dtype=torch.int32)
    at_target = of_target[:, None].where(columns == targets.int()[:, None], 0.0)
    return (softmax * of_softmax[:, None] - at_target).to(values.dtype)
