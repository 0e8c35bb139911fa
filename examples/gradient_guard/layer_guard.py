"""A guard on gradients, which sees a spike in one parameter that the global norm would hide."""

from typing import Any

from pydantic import Field, PrivateAttr

from megatron_bridge import Hook, events


class LayerGuard(Hook):
    """Skip an update if any parameter's gradient norm is far above its own running mean."""

    needs_every_step = True

    factor: float = Field(default=5.0, gt=1)
    """How many times its running mean a norm may be."""
    decay: float = Field(default=0.9, ge=0, lt=1)
    """The running mean's decay in each step."""

    _means: dict[str, float] = PrivateAttr(default_factory=dict)

    def on_gradients_ready(self, event: events.GradientsReady) -> None:
        # These are whole parameters' norms, the same on every rank, and so the state is too.
        spikes = []
        for name, norm in event.norms().items():
            mean = self._means.get(name) or norm
            limit = self.factor * mean
            if norm > limit:
                spikes.append(f"{name} has {norm / mean:.1f} times its usual gradient")
            # A spike counts up to the limit, so a lasting change is accepted after a few steps.
            self._means[name] = self.decay * mean + (1 - self.decay) * min(norm, limit)
        event.run.log("spiking_parameters", len(spikes))
        if spikes:
            event.skip(spikes[0])

    def state_dict(self) -> dict[str, Any]:
        return {"means": dict(self._means)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._means = dict(state["means"])
