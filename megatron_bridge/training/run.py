"""The state that the parts of the loop share."""

import logging
import secrets
import time
from dataclasses import replace

from megatron_bridge.checkpoint.run_folder import RunFolder
from megatron_bridge.core.bus import Bus
from megatron_bridge.core.events import Failure, TrainEnd
from megatron_bridge.core.progress import Progress, Rollback, SavedCheckpoint
from megatron_bridge.core.run import State
from megatron_bridge.data.loading.collator import Collator
from megatron_bridge.data.loading.feed import Feed
from megatron_bridge.data.loading.stream_cursor import Peers
from megatron_bridge.data.order import position_of
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.engine.low_precision import Quantization
from megatron_bridge.engine.model.model import Model
from megatron_bridge.engine.optim.optimizer import Optimizer
from megatron_bridge.engine.optim.parameter_state import ShardedState
from megatron_bridge.engine.pipeline import Pipeline
from megatron_bridge.errors import ending_by
from megatron_bridge.planning.plan import Plan
from megatron_bridge.training.agreement import Agreement
from megatron_bridge.training.hook_run import HookRun
from megatron_bridge.training.metrics import MetricBuffer

_log = logging.getLogger(__name__)


class Engine:
    """Filled in as the run is built."""

    model: Model
    quantization: Quantization
    optimizer: Optimizer
    pipeline: Pipeline

    def __init__(self, world: World) -> None:
        self.world = world
        self.states: dict[str, ShardedState] = {}
        self.kernels: dict[str, str] = {}
        self.exposed: set[str] = set()
        """The parameters that hooks have been handed."""

    def close(self) -> None:
        """Let the model's memory and the groups' threads go, since the process may live on."""
        if hasattr(self, "optimizer"):
            self.optimizer.close()


class RunState:
    """One rank's run, as the loop sees it."""

    def __init__(self, plan: Plan, world: World, folder: RunFolder) -> None:
        self.plan, self.recipe, self.world = plan, plan.recipe, world
        self.folder = folder
        self.job = world.from_main(f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
        self.rollbacks: list[Rollback] = []
        steps, samples = plan.timeline.end()
        self.progress = Progress(
            epoch_size=plan.timeline.epoch_size, total_steps=steps, total_samples=samples
        )
        self.engine = Engine(world)
        peers = Peers(world.ranks.rank, world.ranks.world_size, world.from_rank)
        self.feed = Feed(plan.corpus, plan.recipe.seed, peers)
        self.collator = Collator(
            self.recipe.train.micro_batch_size,
            self.recipe.model.seq_length,
            self.recipe.data.packing,
            world.device,
            self.recipe.model.reads_tokens,
            plan.corpus.first_sample(),
            plan.corpus.masking,
        )
        self.checkpoints: list[SavedCheckpoint] = []
        self.expects_saves = self._has_ended = False
        self.logbook = MetricBuffer()
        self.agreement = Agreement(world, self.logbook)
        self.bus = Bus(HookRun(self), plan.hooks)

    @property
    def skipped_data(self) -> list[tuple[int, int]]:
        return [each.skipped for each in self.rollbacks]

    @property
    def position(self) -> int:
        """In the order of the data."""
        return position_of(self.progress.samples, self.skipped_data)

    def go_to(self, progress: Progress) -> None:
        """Stand where `progress` does, with the end and the rate's schedule of today's recipe."""
        timeline = self.plan.timeline
        steps, samples = timeline.end(progress.step, progress.samples)
        self.progress = replace(progress, total_steps=steps, total_samples=samples)
        lengths = timeline.lr_schedule_lengths(self.recipe.scheduler, steps)
        self.engine.optimizer.schedule(lengths, progress.updates)

    def end(self, state: State, reason: str) -> None:
        """Tell all the hooks, and then raise the first error that any of them had."""
        self._has_ended = True
        if errors := self.bus.emit_despite_errors(TrainEnd, state=state, reason=reason):
            raise errors[0]

    def end_after(self, error: BaseException) -> None:
        """Errors on the way out are reported, but never in place of the one that ended the run."""
        if self._has_ended:
            return
        self._has_ended, (state, reason) = True, ending_by(error)
        errors = self.bus.emit_despite_errors(Failure, error=error) if state == "failed" else []
        for each in errors + self.bus.emit_despite_errors(TrainEnd, state=state, reason=reason):
            _log.warning("While the run was ending: %s", each)

    def close(self) -> None:
        self.feed.close()
        self.engine.close()

    def attribute(self, reason: str) -> str:
        """Say who gave a reason, since it may be one hook on one rank."""
        hook, ranks = self.bus.activity.hook, self.world.ranks
        who = ", ".join(
            filter(None, [hook, f"rank {ranks.rank}" if ranks.world_size > 1 else None])
        )
        return f"{reason} ({who})" if who else str(reason)
