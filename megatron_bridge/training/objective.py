"""The run's loss on one microbatch: its terms, their weights, and their metrics."""

from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from megatron_bridge.core.batch import Predictions
from megatron_bridge.engine.model.cross_entropy import masked_sum
from megatron_bridge.engine.model.predictions import HiddenStates
from megatron_bridge.errors import InputError
from megatron_bridge.losses import CrossEntropy, Loss
from megatron_bridge.training.metrics import MetricBuffer


class MicrobatchLoss:
    def __init__(self, loss: Loss, weights: Mapping[str, float], predictions: Predictions) -> None:
        self._loss, self._predictions, self._mask = loss, predictions, predictions.batch.loss_mask
        self._weights = dict(weights)
        self._added: dict[str, Tensor] = {}

    @cached_property
    def token_losses(self) -> Tensor:
        """The weighted sum of the loss's own terms."""
        parts = [
            values if self._weights[name] == 1 else values * self._weights[name]
            for name, values in self._terms.items()
        ]
        return sum(parts[1:], start=parts[0])

    def add(self, name: str, per_token: Tensor, weight: float) -> None:
        """A hook's term."""
        if name in self._weights:
            raise InputError(f"the loss has a term {name!r} already. Give this one another name.")
        if isinstance(weight, Tensor) and weight.numel() > 1:
            raise InputError(f"the weight of {name!r} is one number. Multiply per_token instead.")
        self._added[name], self._weights[name] = self._checked(name, per_token), weight

    def finish(self, logbook: MetricBuffer) -> tuple[Tensor, Tensor]:
        """The sum to differentiate, and `token_losses`, detached."""
        if not self._added and self._is_plain_cross_entropy():
            # Also after a hook has looked, which must not change a single bit of the run.
            if isinstance(self._predictions, HiddenStates):
                return self._predictions.summed_cross_entropy()
            return masked_sum(self.token_losses, self._mask), self.token_losses.detach()
        total, count = self._mask.new_zeros((), dtype=torch.float32), self._mask.sum()
        for name, per_token in (self._terms | self._added).items():
            term = masked_sum(per_token, self._mask)
            total = total + self._weights[name] * term
            logbook.add(f"loss/{name}", term / count, "mean", count)
            logbook.add(f"loss_weight/{name}", self._weights[name], "max", 1.0)
        return total, self.token_losses.detach()

    def _is_plain_cross_entropy(self) -> bool:
        (name, term), *others = self._loss.terms.items()
        is_plain = type(term) is CrossEntropy and not term.label_smoothing and term.weight == 1
        return is_plain and name == "cross_entropy" and not others

    @cached_property
    def _terms(self) -> dict[str, Tensor]:
        terms = {}
        for name, term in self._loss.terms.items():
            try:
                values = term.per_token(self._predictions)
            except InputError as error:
                raise InputError(f"the loss {name!r}: {error}") from None
            terms[name] = self._checked(name, values)
        return terms

    def _checked(self, name: str, per_token: object) -> Tensor:
        shape = self._mask.shape
        if isinstance(per_token, Tensor) and shape in (per_token.shape, (*per_token.shape, 1)):
            return per_token.reshape(shape).float()
        got = tuple(per_token.shape) if isinstance(per_token, Tensor) else per_token
        raise InputError(
            f"the loss {name!r} needs a value for each token, shaped {tuple(shape)} like "
            f"token_losses, not {got!r}. A scalar would depend on the micro-batch size."
        )
