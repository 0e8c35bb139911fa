"""How far a run has come: its counters, its rollbacks and its checkpoints."""

from dataclasses import dataclass, field, replace

from megatron_bridge.core.progress import Progress, Rollback, SavedCheckpoint
from megatron_bridge.core.timeline import LRScheduleLengths
from megatron_bridge.data.order import position_of
from megatron_bridge.planning.plan import Plan


class RunProgress:
    def __init__(self, plan: Plan) -> None:
        self._timeline, self._scheduler = plan.timeline, plan.recipe.scheduler
        steps, samples = plan.timeline.end()
        self.now = Progress(
            epoch_size=plan.timeline.epoch_size, total_steps=steps, total_samples=samples
        )
        self.rollbacks: list[Rollback] = []

    @property
    def skipped_data(self) -> list[tuple[int, int]]:
        return [each.skipped for each in self.rollbacks]

    @property
    def data_position(self) -> int:
        """The position in the sample order, which also counts the samples that were skipped."""
        return position_of(self.now.samples, self.skipped_data)

    @property
    def lr_schedule_lengths(self) -> LRScheduleLengths:
        return self._timeline.lr_schedule_lengths(self._scheduler, self.now.total_steps)

    def load(self, saved: Progress) -> None:
        """The run's end comes from the current recipe, which may differ from the saved one."""
        steps, samples = self._timeline.end(saved.step, saved.samples)
        self.now = replace(saved, total_steps=steps, total_samples=samples)


@dataclass
class Checkpoints:
    """What the saver and the hooks both know about the run's checkpoints."""

    committed: list[SavedCheckpoint] = field(default_factory=list)
    """Oldest first."""
    expects_saves: bool = False

    def has_step(self, step: int) -> bool:
        """Whether the newest checkpoint is of this step."""
        return bool(self.committed) and self.committed[-1].step == step
