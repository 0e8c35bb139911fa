"""Launches one run of a shrunken recipe in new processes, and returns its trace."""

import functools
import os
import signal
import time
from dataclasses import dataclass

from megatron_bridge.checkpoint.run_folder import read_status
from megatron_bridge.config.recipe import Recipe
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.names import free_name
from megatron_bridge.errors import InputError
from megatron_bridge.hooks import BUILT_IN, Watchdog
from megatron_bridge.launch.local import RankError
from megatron_bridge.placement import Placement
from megatron_bridge.planning.hook_setup import GivenHooks, build_hooks
from megatron_bridge.planning.loss_setup import GivenLoss
from megatron_bridge.planning.optimizer_setup import GivenOptimizer
from megatron_bridge.planning.plan import Datasets
from megatron_bridge.testing.ranks import in_new_processes
from megatron_bridge.testing.verdict import Difference
from megatron_bridge.testing.verification.attribution import explain_failure
from megatron_bridge.testing.verification.shrinking import omitted_hooks, shrink_hook
from megatron_bridge.testing.verification.trace import Trace, merge
from megatron_bridge.training.trainer import Trainer


@dataclass(frozen=True, kw_only=True)
class VerifyInputs:
    """The arguments that the user passed to `verify`."""

    recipe: Recipe
    hooks: GivenHooks
    datasets: Datasets | None
    loss: GivenLoss
    optimizer: GivenOptimizer
    steps: int
    keep: tuple[str, ...]
    ignore: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class TrialJob:
    recipe: Recipe
    nproc: int
    is_plain: bool
    """Whether to train in fp32 without dropout, which layouts need in order to agree."""
    save_at: int
    stops: bool
    step_timeout: float
    """Seconds after which a step counts as hung."""
    without: frozenset[str]
    """The names of the hooks to leave out."""


class JobFailed(Exception):
    def __init__(self, difference: Difference, refusal: InputError | None) -> None:
        self.difference, self.refusal = difference, refusal
        """`refusal` is set if the job was rejected before it began."""


def run_job(inputs: VerifyInputs, job: TrialJob) -> Trace:
    run_dir, work = job.recipe.run_dir, functools.partial(_trace_rank, inputs, job)
    try:
        return merge(in_new_processes(work, job.nproc, timeout=20 * job.step_timeout))
    except (InputError, RankError, TimeoutError) as error:
        if isinstance(error, RankError) and error.killed_by == signal.SIGTERM:
            raise  # `verify` itself is being terminated, so no hook is at fault
        refusal = error if isinstance(error, InputError) and not read_status(run_dir) else None
        raise JobFailed(explain_failure(error, run_dir, job.nproc), refusal) from None


def _trace_rank(inputs: VerifyInputs, job: TrialJob, placement: Placement) -> Trace:
    import torch

    from megatron_bridge.testing.verification.observer import Observer

    with open(f"{job.recipe.run_dir}.log", "a") as log:  # hooks' output would bury the verdict
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    torch.set_num_threads(1)
    started = time.monotonic()
    hooks = build_hooks(inputs.recipe, inputs.hooks)
    absent = {*omitted_hooks(hooks, inputs.keep, in_fp32=job.is_plain), *job.without}
    hooks = {name: hook for name, hook in hooks.items() if name not in absent}
    for name, hook in hooks.items():
        shrink_hook(name, hook, inputs.keep, in_fp32=job.is_plain)
        hook.before = tuple(other for other in hook.before if other in hooks)
        hook.after = tuple(other for other in hook.after if other in hooks)
    observer = Observer(save_at=job.save_at, stops=job.stops, keeps_dropout=not job.is_plain)
    slow = 3 * job.step_timeout
    ours: dict[str, Hook] = {
        "watchdog": Watchdog(step=job.step_timeout, setup=slow, save=slow),
        free_name("verify", hooks): observer,
    }
    for hook in ours.values():
        hook.before = tuple(hooks)
    entries = {name: entry for name, entry in job.recipe.hooks.items() if name not in absent}
    entries |= dict.fromkeys(absent & BUILT_IN.keys(), False)
    result = Trainer(
        job.recipe.model_copy(update={"hooks": entries}),
        hooks | ours,
        datasets=inputs.datasets,
        loss=inputs.loss,
        optimizer=inputs.optimizer,
        placement=placement,
    ).fit()
    trace = observer.trace
    trace.ending = f"{result.state} ({result.reason})"
    trace.seconds = time.monotonic() - started
    return trace
