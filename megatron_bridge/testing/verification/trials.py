"""Defines and runs the trials: reruns in other layouts or with a resume, which must all match."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.custom_model import CustomModelConfig
from megatron_bridge.testing.verdict import Difference
from megatron_bridge.testing.verification.comparing import TraceComparer
from megatron_bridge.testing.verification.jobs import JobFailed, TrialJob, VerifyInputs, run_job
from megatron_bridge.testing.verification.shrinking import MICRO_BATCH_SIZE, changed
from megatron_bridge.testing.verification.trace import Trace


@dataclass(frozen=True)
class Layout:
    nproc: int = 1
    parallel: dict[str, Any] = field(default_factory=dict)
    micro_batch_size: int = MICRO_BATCH_SIZE

    def applied_to(self, recipe: Recipe, is_plain: bool) -> Recipe:
        model = recipe.model
        parallel = recipe.parallel.model_dump() | self.parallel
        chunks, depth = parallel["pp"] * parallel["vpp"], model.num_layers
        if depth > chunks and depth % chunks:
            parallel["layers_per_chunk"] = [len(range(n, depth, chunks)) for n in range(chunks)]
        if model.moe is not None and parallel["tp"] > 1:
            parallel["sequence_parallel"] = True
        changes = {"parallel": parallel, "train.micro_batch_size": self.micro_batch_size}
        if is_plain and model.dropout:
            changes["model.dropout"] = 0
        if is_plain and model.moe is not None:  # the other kind depends on the microbatch
            changes["model.moe.router_load_balancing_type"] = "seq_aux_loss"
        return changed(recipe, changes)


ONE_RANK, TWO_REPLICAS = Layout(), Layout(2)


@dataclass(frozen=True)
class Trial:
    name: str
    layout: Layout
    resumes_in: Layout | None = None
    """The layout to resume in, if the trial is stopped halfway."""
    is_plain: bool = True
    is_optional: bool = False
    """Whether the model or a hook may refuse the layout, which the recipe did not ask for."""
    advice: str = ""

    @property
    def is_exact(self) -> bool:
        return self.resumes_in == self.layout


_RESUME = (
    "Whatever a hook needs from earlier steps belongs in state_dict and load_state_dict. "
    "Only the main rank's is saved, so it must be the same on all."
)
_MICROBATCHES = (
    "What it does depends on how the batch is cut. Work on each token or sample alone, weight a "
    "logged mean by its count, and take step-wide figures from GradientsReady or StepEnd."
)
_RANKS = (
    "Each rank has its own hook, and sees only its own {}. Reduce through run.log, "
    "or take figures from the step-level events, which are the same on all ranks."
)
_UNREPEATABLE = (
    "The run does not repeat itself, even before the stop. Take random numbers from torch's "
    "default generator, which the run seeds, and decide nothing by the clock."
)
_NO_HOOK = "It stays when the hooks are left out. Look at the model, loss, optimizer and data."
_OPTIMIZER_ROUNDING = (
    " An optimizer that computes in bf16 or takes eigenvectors may also magnify rounding errors"
    " until they look like a fault. Try it in higher precision, or with more damping."
)
_FIRST_TIMEOUT, _MIN_TIMEOUT = 120.0, 10.0


def trials_of(recipe: Recipe, small: Recipe) -> Iterator[Trial]:
    """The trials for a recipe, cheapest first."""
    yield Trial("stopped and resumed", ONE_RANK, ONE_RANK, advice=_RESUME)
    yield Trial("another micro-batch size", Layout(micro_batch_size=1), advice=_MICROBATCHES)
    yield Trial("2 data-parallel ranks", TWO_REPLICAS, advice=_RANKS.format("samples"))
    is_plain_module = isinstance(small.model, CustomModelConfig) and small.model.hidden_size == 1
    if not is_plain_module:
        for name, parallel, part in (
            ("2 tensor-parallel ranks", {"tp": 2}, "slices of the weights"),
            ("2 pipeline stages of 2 chunks", {"pp": 2, "vpp": 2}, "layers"),
        ):
            yield Trial(name, Layout(2, parallel), is_optional=True, advice=_RANKS.format(part))
    own, name = _own_layout(recipe)
    if own.parallel:
        yield Trial(name, own, advice=_RANKS.format("part of the work"))
    yield Trial("stopped on 2 ranks, resumed on 1", TWO_REPLICAS, ONE_RANK, advice=_RESUME)
    name = f"stopped and resumed on {name}, in the recipe's precision"
    yield Trial(name, own, own, is_plain=False, advice=_RESUME)


def _own_layout(recipe: Recipe) -> tuple[Layout, str]:
    """The recipe's kinds of parallelism, with two ranks for each."""
    parallel = recipe.parallel
    halved = {key: min(getattr(parallel, key), 2) for key in ("tp", "pp", "vpp", "cp", "ep")}
    parallel = parallel.model_copy(update=halved | {"layers_per_chunk": None})
    stated = parallel.model_dump(exclude_defaults=True, exclude={"distributed_timeout_minutes"})
    if not stated.keys() - {"overlap_grad_reduce"}:
        return TWO_REPLICAS, "2 ranks"
    nproc = parallel.fewest_ranks
    if parallel.replica_size == 1:
        nproc = 2
    elif nproc <= 2:
        nproc *= 2
    settings = ", ".join(f"{key}={str(value).lower()}" for key, value in stated.items())
    return Layout(nproc, stated, micro_batch_size=1), f"{nproc} ranks with {settings}"


class TrialRunner:
    """Runs trials, caches their reference runs, and finds the hook that causes a difference."""

    def __init__(self, inputs: VerifyInputs, small: Recipe) -> None:
        self.comparer = TraceComparer(inputs.ignore, not small.optimizer.is_only_adamw)
        self._inputs, self._small = inputs, small
        # The stop is near the middle, one step before intervals of 2 and of 3 steps are both due.
        self.stop = ((small.train.train_iters or 0) // 2 + 4) // 6 * 6 - 1
        self._uncalled: list[set[tuple[str, str]]] = []
        self._folders = (f"run-{number}" for number in itertools.count())
        self._references: dict[str, Trace] = {}
        self._seconds: float | None = None

    def reference(
        self,
        layout: Layout = ONE_RANK,
        is_plain: bool = True,
        without: frozenset[str] = frozenset(),
    ) -> Trace:
        if (key := repr((layout, is_plain, sorted(without)))) not in self._references:
            self._references[key] = self._run(layout, is_plain, without, next(self._folders))
            self._seconds = self._seconds or self._references[key].seconds
        return self._references[key]

    @property
    def uncalled(self) -> set[tuple[str, str]]:
        """The hooks' handlers that no run has called."""
        return set.intersection(*self._uncalled)

    def attempt(self, trial: Trial, suspects: list[str]) -> Difference | None:
        """The first difference, blamed on the first suspect whose removal makes it disappear."""
        difference, lost = self._compare(trial, frozenset())
        if difference is None and not lost:
            return None
        hook = difference.hook if difference else next(iter(lost))
        if difference and hook is None:
            likeliest_first = sorted(suspects, key=lambda name: name not in lost)
            hook = self._blame(trial, difference, likeliest_first)
        if hook in lost:
            effect = f" {difference.detail}" if difference else ""
            return replace(lost[hook], hook=hook, detail=lost[hook].detail + effect)
        assert difference is not None
        may_be_rounding = not (trial.is_exact or self._small.optimizer.is_only_adamw)
        no_hook = _NO_HOOK + (_OPTIMIZER_ROUNDING if may_be_rounding else "")
        advice = difference.advice or (trial.advice if hook else no_hook)
        return replace(difference, hook=hook, advice=advice)

    def blame_hang(self, trial: Trial, hang: Difference, suspects: list[str]) -> Difference:
        """A stray collective may match a later hook's, so that the innocent hook is what hangs."""
        without: frozenset[str] = frozenset()
        while hang.hook in suspects and len(without := without | {hang.hook}) < len(suspects):
            try:
                self._compare(trial, without)
                break
            except JobFailed as failure:
                if failure.difference.place != "hang" or not failure.difference.hook:
                    break
                hang = failure.difference
        return hang

    def _blame(self, trial: Trial, difference: Difference, suspects: list[str]) -> str | None:
        """Remove the suspects cumulatively, since two hooks may have the same fault."""
        without: frozenset[str] = frozenset()
        for name in suspects:
            try:
                found, _ = self._compare(trial, without | {name})
            except JobFailed:
                continue  # another hook needs it
            if found is None or _identity(found) != _identity(difference):
                return name
            without |= {name}
        return None

    def _compare(
        self, trial: Trial, without: frozenset[str]
    ) -> tuple[Difference | None, dict[str, Difference]]:
        """The first difference, and the state that a resume lost."""
        comparer = self.comparer
        folder = next(self._folders)
        reference = trial.layout if trial.is_exact else ONE_RANK
        expected = self.reference(reference, trial.is_plain, without)
        stops = trial.resumes_in is not None
        first = self._run(trial.layout, trial.is_plain, without, folder, stops)
        if trial.is_exact:
            comparer.learn_nondeterministic(expected, first)
        if difference := comparer.first(expected, first, trial.is_exact):
            return replace(difference, advice=_UNREPEATABLE if trial.is_exact else ""), {}
        if trial.resumes_in is None:
            return None, {}
        second = self._run(trial.resumes_in, trial.is_plain, without, folder)
        difference = comparer.first(expected, second, trial.is_exact, start=len(first.steps))
        if not trial.is_exact:
            return difference, {}
        if difference and difference.place in ("state", "metrics") and not without:
            # The value may be a timing that is first recorded after the stop.
            again = self._run(trial.layout, trial.is_plain, without, next(self._folders))
            comparer.learn_nondeterministic(expected, again)
            difference = comparer.first(expected, second, exact=True, start=len(first.steps))
        return difference, comparer.lost_state(expected, first, second)

    def _run(
        self,
        layout: Layout,
        is_plain: bool,
        without: frozenset[str],
        folder: str,
        stops: bool = False,
    ) -> Trace:
        recipe = layout.applied_to(self._small, is_plain)
        recipe = recipe.model_copy(update={"run_dir": recipe.run_dir.with_name(folder)})
        timeout = _FIRST_TIMEOUT
        if self._seconds:  # scale with the reference run, so that a slow machine gets longer
            timeout = _MIN_TIMEOUT + layout.nproc * self._seconds
        job = TrialJob(
            recipe=recipe,
            nproc=layout.nproc,
            is_plain=is_plain,
            save_at=self.stop,
            stops=stops,
            step_timeout=timeout,
            without=without,
        )
        trace = run_job(self._inputs, job)
        self._uncalled.append(trace.uncalled)
        return trace


def _identity(difference: Difference) -> tuple[object, ...]:
    """Identifies a difference without its values, which change as other hooks are removed."""
    metric = difference.detail.split(" is ")[0] if difference.place == "metrics" else None
    return difference.place, difference.step, metric
