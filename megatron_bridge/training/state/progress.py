"""How far a run has come: its counters, its rollbacks and its checkpoints."""

from dataclasses import replace

from megatron_bridge.core.progress import Progress, Rollback, SavedCheckpoint
from megatron_bridge.core.timeline import Timeline
from megatron_bridge.data.order import position_of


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

    @property
    def skipped_data(self) -> list[tuple[int, int]]:
        return [each.skipped for each in self.rollbacks]

    @property
    def data_position(self) -> int:
        """The position in the sample order, which also counts the samples that were skipped."""
        return position_of(self.now.samples, self.skipped_data)

    @property
    def is_over(self) -> bool:
        """Whether the run has reached the recipe's duration."""
        return self.now.step >= self.now.total_steps

    @property
    def is_saved(self) -> bool:
        """Whether the newest checkpoint is of the current step."""
        return bool(self.checkpoints) and self.checkpoints[-1].step == self.now.step

    def load(self, saved: Progress) -> None:
        """The run's end comes from the current recipe, which may differ from the saved one."""
        steps, samples = self._timeline.end(saved.step, saved.samples)
        self.now = replace(saved, total_steps=steps, total_samples=samples)
