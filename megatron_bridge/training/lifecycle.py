"""One rank's run from connecting to leaving, however it ends."""

import logging
from contextlib import closing
from dataclasses import replace

from megatron_bridge.config.placement import Placement
from megatron_bridge.config.sections import NumericChecksConfig
from megatron_bridge.core import events
from megatron_bridge.engine.world import connect
from megatron_bridge.training.assembly import assemble
from megatron_bridge.training.boundary import Boundary, Ending
from megatron_bridge.training.loop import train
from megatron_bridge.training.numeric_checks import NumericChecks
from megatron_bridge.training.plan import Plan
from megatron_bridge.training.result import Result
from megatron_bridge.training.run import RunState
from megatron_bridge.training.run_folder import RunFolder
from megatron_bridge.training.step import Step

_log = logging.getLogger(__name__)


def fit(plan: Plan, placement: Placement) -> Result:
    recipe = plan.recipe
    if recipe.numeric_checks != NumericChecksConfig():
        checks = {"numeric_checks": NumericChecks(checks=recipe.numeric_checks)}
        plan = replace(plan, hooks=plan.hooks | checks)
    with (
        connect(recipe, placement) as world,
        closing(RunFolder(recipe.run_dir, world.ranks.is_main)) as folder,
    ):
        run = RunState(plan, world)
        boundary = Boundary(run)
        try:
            assemble(run)
            step = Step(run)
            folder.begin(recipe, run.progress.step)
            run.agreement.set_clock(run.progress.seconds)
            ending = train(run, step, boundary, resumed=False)
        except BaseException as error:
            _end_after(error, run, folder)
            raise
        _end(ending, run, folder)
    return Result(
        state=ending.state,
        reason=ending.reason,
        progress=run.progress,
        metrics=boundary.metrics,
        directory=recipe.run_dir,
    )


def _end(ending: Ending, run: RunState, folder: RunFolder) -> None:
    errors = run.bus.emit_despite_errors(events.TrainEnd, state=ending.state, reason=ending.reason)
    if errors and ending.state != "failed":
        ending = Ending("failed", str(errors[0]))
    folder.write_status(ending.state, run.progress.step, ending.reason)
    if errors:
        raise errors[0]


def _end_after(error: BaseException, run: RunState, folder: RunFolder) -> None:
    """Errors on the way out are reported, but never in place of the one that ended the run."""
    if isinstance(error, KeyboardInterrupt):
        ending, errors = Ending("interrupted", "Ctrl-C"), []
    else:
        ending = Ending("failed", str(error) or type(error).__name__)
        errors = run.bus.emit_despite_errors(events.Failure, error=error)
    try:
        _end(ending, run, folder)
    except Exception as late_error:
        errors.append(late_error)
    for each in errors:
        _log.warning("While the run was ending: %s", each)
