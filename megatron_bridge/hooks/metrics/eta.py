"""How long a run has to go."""

import time
from collections.abc import Mapping

from megatron_bridge.core.run import Run


class Pace:
    """Make a new one at a resume or a rollback, since what came before says little."""

    def __init__(self) -> None:
        self._batch_size = 0.0
        self._since, self._samples = 0.0, 0

    def seconds_left(self, run: Run, metrics: Mapping[str, float]) -> float:
        """At the pace of this batch size so far, evaluations and saves included.

        The first step has only its own speed to go by, and is then left out for its warm-up.
        """
        now, progress = time.monotonic(), run.progress
        if metrics["batch_size"] != self._batch_size:
            self._batch_size, self._since = metrics["batch_size"], now
            self._samples = progress.samples
        if (done := progress.samples - self._samples) > 0:
            a_sample = (now - self._since) / done
        else:
            a_sample = run.recipe.model.seq_length / metrics["tokens_per_second"]
        return a_sample * max(0, progress.total_samples - progress.samples)
