"""Cross-entropy and z-loss. Neither materialises the full logits."""

from __future__ import annotations

from typing import TYPE_CHECKING

from megatron_bridge.config.sections.base import Fraction
from megatron_bridge.core.batch import Predictions
from megatron_bridge.losses.terms import Term

if TYPE_CHECKING:
    from torch import Tensor


class CrossEntropy(Term):
    """The negative log-likelihood of each label, computed without materialising the full logits."""

    label_smoothing: Fraction = 0.0
    """The fraction of the target that is spread evenly over the vocabulary, from 0 to 1."""

    def per_token(self, predictions: Predictions) -> Tensor:
        losses = predictions.cross_entropy()
        if not self.label_smoothing:
            return losses
        uniform = predictions.logsumexp() - predictions.mean_logit()
        return losses.lerp(uniform, self.label_smoothing)


class ZLoss(Term):
    """Z-loss: the squared logsumexp of the logits, which stops them drifting. Try weight 1e-4."""

    def per_token(self, predictions: Predictions) -> Tensor:
        return predictions.logsumexp().square()
