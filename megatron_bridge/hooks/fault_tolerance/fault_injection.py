"""The hook that injects faults, to test how a run recovers."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterable
from typing import Any, Literal

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.units import Count, PositiveCount, Seconds
from megatron_bridge.core import events
from megatron_bridge.core.hook import Hook
from megatron_bridge.errors import InputError
from megatron_bridge.storage.links import make_subfolder, remove_link


class FaultInjection(Hook):
    """Inject a fault on one rank in a step's first forward pass, to test fault tolerance."""

    needs_every_step = True
    after = ("stragglers",)  # so that its clock is running

    kind: Literal["kill", "hang", "freeze", "raise", "slow", "nan"]
    """The fault: SIGKILL (`kill`), an endless wait (`hang`), SIGSTOP (`freeze`), an exception
    (`raise`), a delay (`slow`) or NaN gradients (`nan`)."""
    step: PositiveCount
    """The first step with the fault."""
    steps: PositiveCount = 1
    """The number of consecutive steps with the fault."""
    rank: Count = 0
    """The rank that gets the fault."""
    delay: Seconds = 1.0
    """The time that `slow` adds to a step."""
    once: bool = True
    """Leave a marker in the run's `faults/`, so a restart or rollback does not repeat the fault."""

    _nan_hook: Any = None

    def recipe_problems(self, recipe: Recipe) -> Iterable[str]:
        if self.kind == "nan" and recipe.parallel.gathers_weights_late:
            yield "nan needs whole parameters. Rehearse it with parallel.shard=gradients."

    def on_setup(self, event: events.Setup) -> None:
        size = event.run.ranks.world_size
        has_struck = (event.run.directory / "faults").exists()
        if self.rank >= size and not has_struck:  # after a fault, it may resume on fewer ranks
            raise InputError(f"there is no rank {self.rank} among {size}. Ranks count from 0.")

    def on_forward_start(self, event: events.ForwardStart) -> None:
        run = event.run
        is_due = self.step <= event.step < self.step + self.steps and run.ranks.rank == self.rank
        if not is_due or event.microbatch or event.chunk:
            return
        name = f"{self.kind}-rank-{self.rank}-step-{event.step}"
        remove_link(mark := make_subfolder(run.directory / "faults") / name)
        if self.once and mark.exists():
            return
        mark.touch()
        self.strike(event)

    def strike(self, event: events.ForwardStart) -> None:
        """Cause the fault."""
        match self.kind:
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "freeze":
                os.kill(os.getpid(), signal.SIGSTOP)
            case "hang":
                threading.Event().wait()
            case "raise":
                raise RuntimeError("a fault that the recipe asked for")
            case "slow":
                time.sleep(self.delay)
            case "nan":
                trained = [each for each in event.run.parameters().values() if each.requires_grad]
                self._nan_hook = trained[-1].register_hook(lambda gradient: gradient * math.nan)

    def on_step_end(self, event: events.StepEnd) -> None:
        if self._nan_hook is not None:
            self._nan_hook.remove()
            self._nan_hook = None
