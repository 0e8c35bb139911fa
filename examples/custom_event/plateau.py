"""An event of your own: one hook finds a plateau, and any number of others act on it."""

import math
from dataclasses import dataclass
from typing import Any

from megatron_bridge import Hook, events


@dataclass(frozen=True)
class PlateauReached(events.Event):
    """The validation loss has stopped falling. Hooks receive it in `on_plateau_reached`."""

    loss: float


class FindPlateau(Hook):
    """Emit `PlateauReached` after each validation that is hardly better than the best so far."""

    min_gain: float = 0.01
    """The share by which the loss must fall."""

    _best: float = math.inf

    def on_eval_end(self, event: events.EvalEnd) -> None:
        if event.split != "valid":
            return
        loss = event.metrics["val/loss"]
        if loss > self._best * (1 - self.min_gain):
            event.run.emit(PlateauReached, loss=loss)
        self._best = min(self._best, loss)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best = state["best"]


class SaveAtPlateau(Hook):
    """Keep a checkpoint of each plateau, from which to branch with a lower rate."""

    def on_plateau_reached(self, event: PlateauReached) -> None:
        event.run.request_save(tag="plateau")
