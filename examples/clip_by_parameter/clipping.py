"""Clips each parameter's gradient by its own norm, so that one spike does not shrink the others."""

import torch
from pydantic import Field

from megatron_bridge import Hook, events


class ClipByParameter(Hook):
    """Scale down each gradient whose norm is above a limit."""

    limit: float = Field(default=0.1, gt=0)
    """The largest norm that one parameter's gradient may have."""
    match: str = "*"
    """A glob of the parameters to clip."""

    def on_gradients_ready(self, event: events.GradientsReady) -> None:
        # The norms are the same on every rank, so all of them make the call, or none.
        clipped = sum(norm > self.limit for norm in event.norms(self.match).values())
        event.run.log("clipped_parameters", clipped)
        if clipped:
            event.edit_gradients(self.match, self.clip)

    def clip(self, name: str, gradient: torch.Tensor) -> torch.Tensor:
        return gradient * (self.limit / gradient.norm()).clamp(max=1)
