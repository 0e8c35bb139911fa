"""Tells on a laptop whether a recipe's hooks would break a run on a cluster."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.core.hook import Hook
from megatron_bridge.errors import InputError, suggest
from megatron_bridge.planning.hook_catalog import default_hooks
from megatron_bridge.planning.hook_setup import GivenHooks, build_hooks, collect_hooks
from megatron_bridge.planning.loss_setup import GivenLoss
from megatron_bridge.planning.plan import Datasets, with_datasets
from megatron_bridge.testing.verdict import Verdict
from megatron_bridge.testing.verification.attribution import is_built_in
from megatron_bridge.testing.verification.jobs import JobFailed, Subject
from megatron_bridge.testing.verification.shrinking import left_out, shrink
from megatron_bridge.testing.verification.trials import Bench, trials_of

FEWEST_STEPS = 6
_REFERENCE = "one rank"
_SHRUNKEN = (
    "If it needs a size or the data as in the recipe, keep that: `model.hidden_size`, `data`."
)


def verify(
    recipe: Recipe,
    hooks: GivenHooks = (),
    *,
    datasets: Datasets | None = None,
    loss: GivenLoss = None,
    steps: int = 10,
    keep: Iterable[str] = (),
    ignore: Iterable[str] = (),
    progress: Callable[[str], object] | None = None,
) -> Verdict:
    """Run the recipe, shrunken, in several layouts and through stops, and compare the runs.

    `hooks`, `datasets` and `loss` are as for `Trainer`. `keep` has keys or sections of the recipe
    to leave unshrunk. `ignore` has globs of metrics, and of hooks' values as `hook._attribute`,
    that may differ. `progress` is given a line for each trial. The recipe's `run_dir` is not used.
    """
    if not isinstance(recipe, Recipe):
        raise InputError(f"verify takes a Recipe, as from Recipe.load(path), not {recipe!r}.")
    if steps < FEWEST_STEPS:
        raise InputError(f"a stop and a resume need {FEWEST_STEPS} steps or more, not {steps}.")
    subject = Subject(
        recipe=with_datasets(recipe, datasets or {}),
        hooks=collect_hooks(hooks),
        datasets=datasets,
        loss=loss,
        keep=_names(keep),
    )
    built = build_hooks(subject.recipe, subject.hooks)
    _check_keep(subject, built)
    with tempfile.TemporaryDirectory(prefix="megatron-hooks-verify-") as folder:
        return _verify(subject, built, Path(folder), steps, _names(ignore), progress or len)


def assert_verified(recipe: Recipe, hooks: GivenHooks = (), **options: Any) -> Verdict:
    """For a test: `verify`, with the same options, raising `AssertionError` at a difference."""
    __tracebackhide__ = True
    if not (verdict := verify(recipe, hooks, **options)):
        raise AssertionError(str(verdict))
    return verdict


def _verify(
    subject: Subject,
    hooks: dict[str, Hook],
    folder: Path,
    steps: int,
    ignore: tuple[str, ...],
    say: Callable[[str], object],
) -> Verdict:
    absent, defaults = left_out(hooks, subject.keep), default_hooks(subject.recipe.data)
    tried = [name for name in hooks if name not in absent]
    say(f"Hooks: {', '.join(tried) or 'none'}")
    try:
        small, bench, notes = _first_that_trains(subject, folder, steps, ignore)
    except JobFailed as failure:
        advice = failure.difference.advice or _SHRUNKEN
        failed = replace(failure.difference, trial=_REFERENCE, advice=advice)
        return Verdict(trials=(), notes=(), difference=failed)
    say(f"ran   {_REFERENCE}, {steps} steps: the reference")
    if named := [n for n in absent if n not in defaults or not is_built_in(type(hooks[n]))]:
        notes.append(f"Left out, as they act outside the run: {', '.join(named)}.")
    users = [name for name in tried if not is_built_in(type(hooks[name]))]
    suspects = users + [name for name in tried if name not in (*users, *defaults)]
    passed: list[str] = []
    for trial in trials_of(subject.recipe, small):
        try:
            difference = bench.attempt(trial, suspects)
        except JobFailed as failure:
            difference = failure.difference
            if difference.place == "hang":
                difference = bench.first_to_hang(trial, difference, users)
            elif trial.is_optional and failure.refusal:
                notes.append(f"Not tried on {trial.name}: {failure.refusal}")
                continue
        say(f"{'FAIL' if difference else 'ok':6}{trial.name}")
        if difference:
            difference = replace(difference, trial=trial.name)
            return Verdict(trials=tuple(passed), notes=tuple(notes), difference=difference)
        passed.append(trial.name)
    notes += _blind_spots(bench)
    return Verdict(trials=tuple(passed), notes=tuple(notes), difference=None)


def _first_that_trains(
    subject: Subject, folder: Path, steps: int, ignore: tuple[str, ...]
) -> tuple[Recipe, Bench, list[str]]:
    """A hook may name a deep layer, and a short row may hold no token to learn."""
    for roomy in (False, True):
        (place := folder / str(int(roomy))).mkdir()
        small, notes = shrink(subject.recipe, place, steps=steps, keep=subject.keep, roomy=roomy)
        bench = Bench(subject, small, ignore)
        try:
            trace = bench.reference()
        except JobFailed as failure:
            if roomy and failure.refusal:
                raise InputError(f"{failure.refusal}\n{_SHRUNKEN}") from None
            if roomy or failure.difference.place == "hang":
                raise
            continue
        if len(trace.steps) <= bench.stop:
            raise InputError(
                f"the run ends after {len(trace.steps)} steps, {trace.ending}, which leaves "
                "nothing to resume. Override the option that ends it."
            )
        if any(step.skipped is None for step in trace.steps):
            return small, bench, notes
    raise InputError(
        f"every update is skipped: {trace.steps[0].skipped}. That leaves nothing to compare. "
        "Override the option that skips them, or keep `model.seq_length`."
    )


def _blind_spots(bench: Bench) -> Iterator[str]:
    reference = bench.reference()
    if uncalled := sorted(".".join(each) for each in bench.uncalled if each[1] != "on_failure"):
        yield f"Never called, and so not checked: {', '.join(uncalled)}."
    if unsteady := sorted(bench.comparer.unsteady):
        yield f"Not compared, as they vary between identical runs: {', '.join(unsteady)}."
    if not reference.is_fp32:
        yield "A hook sets a precision below fp32, so layouts were compared by their data alone."


def _names(given: Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def _check_keep(subject: Subject, hooks: Mapping[str, Hook]) -> None:
    values = subject.recipe.to_dict()
    known = ["model", "data", "hooks", *(f"hooks.{name}" for name in hooks)]
    known += [f"model.{key}" for key in values["model"]]
    known += [f"hooks.{name}.{key}" for name, hook in hooks.items() for key in vars(hook)]
    for key in subject.keep:
        if key not in known:
            raise InputError(f"keep: {key} is nothing that can be kept. {suggest(key, known)}")
