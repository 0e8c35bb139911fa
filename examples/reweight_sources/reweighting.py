"""Steering the data: after each validation, train more on the sources with the highest loss."""

import math

from pydantic import Field

from megatron_bridge import Hook, InputError, events


class ReweightByLoss(Hook):
    """Blend the sources by a softmax of their validation losses, mixed with even shares.

    The hook has no state: the trainer saves the blend, and a rollback restores it.
    """

    temperature: float = Field(default=1.0, gt=0)
    """In nats. The lower it is, the more the source with the highest loss gets."""
    smoothing: float = Field(default=0.2, ge=0, le=1)
    """The share of the samples that is divided evenly, so that no source is forgotten."""

    def on_eval_end(self, event: events.EvalEnd) -> None:
        # An unbroken run lacks the evaluation of a stop. An EMA's metrics have other names.
        if event.due_to_stop or "val/loss" not in event.metrics:
            return
        losses = {}
        for source in event.run.sources():
            if (metric := f"val/source/{source.name}/loss") not in event.metrics:
                raise InputError(
                    f"there is no {metric}. Train on several sources, validate on each of them "
                    "with data.split, and evaluate enough samples to reach them all."
                )
            losses[source.name] = event.metrics[metric]
        if not all(map(math.isfinite, losses.values())):
            return
        highest = max(losses.values())
        scores = {name: math.exp((x - highest) / self.temperature) for name, x in losses.items()}
        scale, even = (1 - self.smoothing) / sum(scores.values()), self.smoothing / len(scores)
        weights = {name: scale * score + even for name, score in scores.items()}
        # Two significant digits, since the last digits of a loss depend on the parallel layout.
        event.run.request_blend({name: float(f"{x:.2g}") for name, x in weights.items()})
