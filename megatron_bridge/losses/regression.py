"""Regression losses, which compare one of the model's outputs with a field of the batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from megatron_bridge.config.sections.base import Positive
from megatron_bridge.config.sections.loss import DTypePolicy
from megatron_bridge.errors import InputError, suggest
from megatron_bridge.losses.terms import Term

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_bridge.core.batch import Predictions


class RegressionTerm(Term):
    """A subclass defines the elementwise loss, which is averaged over each token or sample."""

    prediction: str | None = None
    """The model output to compare. By default, the only one, or the one named like `target`."""
    target: str = "targets"
    """The name of the batch field that holds the target."""
    dtype_policy: DTypePolicy | None = None
    """Overrides `loss.dtype_policy` for this term."""

    def elementwise(self, prediction: Tensor, target: Tensor) -> Tensor:
        """The loss of each element. The two arguments and the result have the same shape."""
        raise InputError(f"{type(self).__name__} must define elementwise.")

    def per_token(self, predictions: Predictions) -> Tensor:
        outputs, mask = predictions.outputs, predictions.batch.loss_mask
        only = next(iter(outputs)) if len(outputs) == 1 else self.target
        prediction = _pick(outputs, self.prediction or only, "prediction", "the model's outputs")
        target = _pick(predictions.batch, self.target, "target", "the batch")
        # Broadcasting would compare each sample with every other.
        if prediction.shape[1:] != target.shape[1:] and not (
            prediction.squeeze(-1).shape == target.shape
            or target.squeeze(-1).shape == prediction.shape
        ):
            raise InputError(
                f"the prediction has the shape {tuple(prediction.shape)}, and the target "
                f"{tuple(target.shape)}. Make them the same."
            )
        if mask[0].numel() > 1 and prediction.shape[: mask.ndim] != mask.shape:
            raise InputError(
                f"the prediction's shape, {tuple(prediction.shape)}, must start with the loss "
                f"mask's, {tuple(mask.shape)}."
            )
        prediction, target = self._cast_to_one_dtype(prediction, target.reshape(prediction.shape))
        # Padding may hold anything, and a NaN would come back through the gradient.
        counts = (mask != 0)[..., None]
        pair = (each.reshape(*mask.shape, -1).where(counts, 0.0) for each in (prediction, target))
        return self.elementwise(*pair).float().mean(-1)

    def _cast_to_one_dtype(self, prediction: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        if self.dtype_policy == "strict" and prediction.dtype != target.dtype:
            raise InputError(
                f"the prediction is {prediction.dtype}, and the target {target.dtype}. Convert "
                "one, or set loss.dtype_policy to prediction_to_target or target_to_prediction."
            )
        if self.dtype_policy == "target_to_prediction":
            return prediction, target.to(prediction.dtype)
        target = target if target.is_floating_point() else target.float()
        return prediction.to(target.dtype), target


def _pick(tensors: Mapping[str, Tensor], name: str, option: str, place: str) -> Tensor:
    if name not in tensors:
        raise InputError(
            f"there is no {name!r} in {place}. Set `{option}`. {suggest(name, tensors)}"
        )
    return tensors[name]


class MeanSquaredError(RegressionTerm):
    """The mean squared error (MSE) over the elements of a token or a sample."""

    def elementwise(self, prediction: Tensor, target: Tensor) -> Tensor:
        return (prediction - target).square()


class L1(RegressionTerm):
    """The mean absolute error (MAE) over the elements of a token or a sample."""

    def elementwise(self, prediction: Tensor, target: Tensor) -> Tensor:
        return (prediction - target).abs()


class Huber(RegressionTerm):
    """The mean Huber loss over the elements of a token or a sample."""

    delta: Positive = 1.0
    """The error at which the loss changes from quadratic to linear."""

    def elementwise(self, prediction: Tensor, target: Tensor) -> Tensor:
        import torch.nn.functional as F

        return F.huber_loss(prediction, target, reduction="none", delta=self.delta)
