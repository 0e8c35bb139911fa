"""metrics.jsonl"""

import json
import math
from collections.abc import Mapping
from typing import TextIO

from megatron_bridge.core import events
from megatron_bridge.core.hook import Hook


class MetricsFile(Hook):
    """Write each step's metrics as a line of `metrics.jsonl` in the run's folder."""

    _file: TextIO | None = None

    def line(self, metrics: Mapping[str, float]) -> str:
        """JSON has no NaN or infinity, so those become null."""
        return json.dumps({k: v if math.isfinite(v) else None for k, v in metrics.items()})

    def on_train_start(self, event: events.TrainStart) -> None:
        if event.run.ranks.is_main:
            path = event.run.directory / "metrics.jsonl"
            self._file = path.open("a", buffering=1, encoding="utf-8")

    def on_metrics_ready(self, event: events.MetricsReady) -> None:
        if self._file is not None:
            self._file.write(self.line(event.metrics) + "\n")

    def on_train_end(self, event: events.TrainEnd) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None
