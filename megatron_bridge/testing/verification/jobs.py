"""One launch of a shrunken recipe, in new processes, and the trace that it leaves."""

import functools
import os
import signal
import time
from dataclasses import dataclass, field
from pathlib import Path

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
from megatron_bridge.planning.plan import Datasets
from megatron_bridge.testing.ranks import in_new_processes
from megatron_bridge.testing.verdict import Difference
from megatron_bridge.testing.verification.attribution import explain_failure
from megatron_bridge.testing.verification.shrinking import fit_to_trial, left_out
from megatron_bridge.testing.verification.trace import Trace, merge
from megatron_bridge.training.trainer import Trainer


@dataclass(frozen=True, kw_only=True)
class Subject:
    """What the user gave."""

    recipe: Recipe
    hooks: GivenHooks
    datasets: Datasets | None
    loss: GivenLoss
    keep: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Job:
    recipe: Recipe
    nproc: int
    is_plain: bool
    """In fp32 and without dropout, as layouts must be to agree."""
    save_at: int
    stops: bool
    patience: float
    """Seconds after which a step counts as hung."""
    without: frozenset[str] = field(default_factory=frozenset)


class JobFailed(Exception):
    def __init__(self, difference: Difference, refusal: InputError | None) -> None:
        self.difference, self.refusal = difference, refusal
        """The latter if the job was turned down before it began."""


def run_job(subject: Subject, job: Job) -> Trace:
    run_dir, work = job.recipe.run_dir, functools.partial(_trace_rank, subject, job)
    try:
        return merge(in_new_processes(work, job.nproc, timeout=20 * job.patience))
    except (InputError, RankError, TimeoutError) as error:
        if isinstance(error, RankError) and error.killed_by == signal.SIGTERM:
            raise  # verify is being ended, which says nothing about a hook
        refusal = error if isinstance(error, InputError) and not read_status(run_dir) else None
        raise JobFailed(explain_failure(error, run_dir, job.nproc), refusal) from None


def _trace_rank(subject: Subject, job: Job, placement: Placement) -> Trace:
    import torch

    from megatron_bridge.testing.verification.observer import Observer

    _write_output_to(Path(f"{job.recipe.run_dir}.log"))
    torch.set_num_threads(1)
    started, hooks = time.monotonic(), build_hooks(subject.recipe, subject.hooks)
    absent = {*left_out(hooks, subject.keep, in_fp32=job.is_plain), *job.without}
    hooks = {name: hook for name, hook in hooks.items() if name not in absent}
    for name, hook in hooks.items():
        fit_to_trial(name, hook, subject.keep, in_fp32=job.is_plain)
        hook.before = tuple(other for other in hook.before if other in hooks)
        hook.after = tuple(other for other in hook.after if other in hooks)
    observer = Observer(save_at=job.save_at, stops=job.stops, drops_out=not job.is_plain)
    slow = 3 * job.patience
    ours: dict[str, Hook] = {
        "watchdog": Watchdog(step=job.patience, setup=slow, save=slow),
        free_name("verify", hooks): observer,
    }
    for hook in ours.values():
        hook.before = tuple(hooks)
    entries = {name: entry for name, entry in job.recipe.hooks.items() if name not in absent}
    entries |= dict.fromkeys(absent & BUILT_IN.keys(), False)
    result = Trainer(
        job.recipe.model_copy(update={"hooks": entries}),
        hooks | ours,
        datasets=subject.datasets,
        loss=subject.loss,
        placement=placement,
    ).fit()
    trace = observer.trace
    trace.ending, trace.seconds = f"{result.state} ({result.reason})", time.monotonic() - started
    return trace


def _write_output_to(path: Path) -> None:
    """What hooks print, a dozen runs over, would bury the verdict."""
    with path.open("a") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
