"""How far a run has come: its counters, its rollbacks and its checkpoints."""

from dataclasses import replace

from megatron_bridge.core.progress import Progress, Rollback, SavedCheckpoint
from megatron_bridge.core.timeline import Timeline


class RunProgress:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        steps, samples = timeline.end()
        self.now = Progress(
            epoch_size=timeline.epoch_size, total_steps=steps, total_samples=samples
        )
        self.rollbacks: list[Rollback] = []
        self.checkpoints: list[SavedCheckpoint] = []
        """The committed checkpoints, oldest first."""
        self.expects_saves = False
        self.is_settled = False
        """Whether the ranks may not agree again before they draw the next batch."""

    @property
    def step_of_requests(self) -> int:
        """The step by whose end all ranks are sure to know of a request that is made now."""
        return self.now.step + self.is_settled

    @property
    def skipped_data(self) -> list[tuple[int, int]]:
        return [each.skipped for each in self.rollbacks]

    @property
    def is_over(self) -> bool:
        """Whether the run has reached the recipe's duration."""
        return self.now.step >= self.now.total_steps

    @property
    def is_saved(self) -> bool:
        """Whether the newest checkpoint is of the current step."""
        return bool(self.checkpoints) and self.checkpoints[-1].step == self.now.step

    def load(self, saved: Progress) -> None:
        """The run's end and an epoch's size come from the current recipe, which may differ."""
        steps, samples = self._timeline.end(saved.step, saved.samples)
        size = self._timeline.epoch_size
        self.now = replace(saved, epoch_size=size, total_steps=steps, total_samples=samples)
