"""Faults on demand, to rehearse what a run does about them."""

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


class FaultInjection(Hook):
    """Make one rank fail in a step's first forward pass, to rehearse what the run does then."""

    needs_every_step = True
    after = ("stragglers",)  # so that its clock is running

    kind: Literal["kill", "hang", "freeze", "raise", "slow", "nan"]
    """The rank is killed, hangs, is frozen, raises an error, is slow, or gets NaN gradients."""
    step: PositiveCount
    """The first step to strike in."""
    steps: PositiveCount = 1
    """For how many steps in a row."""
    rank: Count = 0
    """The rank to strike."""
    delay: Seconds = 1.0
    """What `slow` adds to a step."""
    once: bool = True
    """Leave a mark in the run's `faults/`, and spare that step after a restart or a rollback."""

    _poison: Any = None

    def recipe_problems(self, recipe: Recipe) -> Iterable[str]:
        if self.kind == "nan" and recipe.parallel.gathers_weights_late:
            yield "nan needs whole parameters. Rehearse it with parallel.shard=gradients."

    def on_setup(self, event: events.Setup) -> None:
        size, has_struck = event.run.ranks.world_size, (event.run.directory / "faults").exists()
        if self.rank >= size and not has_struck:  # afterwards the run may be back on fewer ranks
            raise InputError(f"there is no rank {self.rank} among {size}. Ranks count from 0.")

    def on_forward_start(self, event: events.ForwardStart) -> None:
        run = event.run
        is_due = self.step <= event.step < self.step + self.steps and run.ranks.rank == self.rank
        if not is_due or event.microbatch or event.chunk:
            return
        mark = run.directory / "faults" / f"{self.kind}-rank-{self.rank}-step-{event.step}"
        if self.once and mark.exists():
            return
        mark.parent.mkdir(exist_ok=True)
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
                self._poison = trained[-1].register_hook(lambda gradient: gradient * math.nan)

    def on_step_end(self, event: events.StepEnd) -> None:
        if self._poison is not None:
            self._poison.remove()
            self._poison = None
