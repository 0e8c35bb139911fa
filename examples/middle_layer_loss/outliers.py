"""A loss on a middle layer, against the outlier features that make a model hard to quantise."""

from pydantic import Field
from torch import Tensor

from megatron_bridge import Hook, events


def kurtosis(output: Tensor) -> Tensor:
    """From `[samples, tokens, features]` to a value for each token: 3 for Gaussian features."""
    centred = output.float() - output.float().mean(-1, keepdim=True)
    return centred.pow(4).mean(-1) / (centred.square().mean(-1).square() + 1e-20)


class PenalizeOutliers(Hook):
    """Penalise the kurtosis of the output of each of `modules`."""

    weight: float = Field(default=0.01, ge=0)
    """The penalty's coefficient. With 0 it is only logged."""

    def on_module_output(self, event: events.ModuleOutput) -> None:
        event.add_loss("kurtosis", kurtosis, weight=self.weight)
