"""`Result`, which `Trainer.fit` returns, also for a run that had finished before."""

import math
from dataclasses import dataclass
from pathlib import Path

from megatron_bridge.checkpoint import listing
from megatron_bridge.checkpoint.run_folder import read_metrics, read_status
from megatron_bridge.config.recipe import Recipe, home_key, home_of, with_references_of
from megatron_bridge.config.stored import load_stored_recipe
from megatron_bridge.core.progress import Progress
from megatron_bridge.core.run import State
from megatron_bridge.errors import InputError
from megatron_bridge.planning.plan import Plan
from megatron_bridge.storage.object_store import suppress_unless_outage

ALREADY_FINISHED = "had reached the recipe's duration already"


@dataclass(frozen=True, kw_only=True)
class Result:
    """How a run ended, the same on every rank. A failure is raised instead."""

    state: State
    """`finished`, `stopped` or `interrupted`."""
    reason: str
    """Why it ended."""
    progress: Progress
    """The counts of steps, samples and tokens at the end."""
    metrics: dict[str, float]
    """The last step's metrics, as in its line of `metrics.jsonl`."""
    directory: Path
    """The run's folder."""

    @property
    def step(self) -> int:
        """The step at which it ended."""
        return self.progress.step


def already_finished(progress: Progress, metrics: dict[str, float], directory: Path) -> Result:
    return Result(
        state="finished",
        reason=ALREADY_FINISHED,
        progress=progress,
        metrics=metrics,
        directory=directory,
    )


def result_without_checkpoint(plan: Plan) -> Result | None:
    """The result of a run that finished with checkpoints off, read from its metrics file.

    None if there is training to do, or if the last step has a checkpoint.
    """
    home, key = home_of(plan.recipe), home_key(plan.recipe)
    status = read_status(home)
    is_finished = status.get("state") == "finished"
    if not is_finished or listing.checkpoint_path(home, status["step"]).exists():
        return None
    if not _is_stored_recipe(plan.recipe):
        if listing.committed(home):
            return None
        raise InputError(
            f"{home} holds a finished run with another recipe, and no checkpoint to go on "
            f"from. Choose another {key}, or delete that folder."
        )
    if listing.committed(home) and "checkpoint" in plan.hooks:
        return None  # its last checkpoint was removed, so that the run would go back
    lines = read_metrics(home)
    steps, samples = plan.timeline.end()
    progress = Progress(
        step=steps,
        updates=steps - sum(bool(line.get("skipped")) for line in lines),
        samples=samples,
        tokens=plan.timeline.tokens_at(samples),
        epoch_size=plan.timeline.epoch_size,
        total_steps=steps,
        total_samples=samples,
    )
    metrics = {k: math.nan if v is None else v for k, v in lines[-1].items()} if lines else {}
    return already_finished(progress, metrics, plan.recipe.run_dir)


def _is_stored_recipe(recipe: Recipe) -> bool:
    with suppress_unless_outage(InputError):
        stored = load_stored_recipe(recipe.run_dir, home_of(recipe)).to_dict()
        return with_references_of(recipe, stored) == recipe.to_dict()
    return False
