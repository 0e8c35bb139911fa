"""Finds the first difference between two traces, in the order in which one causes the next."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from megatron_bridge.testing.verdict import Difference, Place
from megatron_bridge.testing.verification.shrinking import LEARNING_RATE
from megatron_bridge.testing.verification.trace import Leaves, StepTrace, Trace

_LOSS_TOLERANCE = 1e-4
# Figures of single parameters, and what hooks derive from them, carry more rounding than the loss.
_TOLERANCE, _FLOOR = 1e-3, 1e-6
_SHARE_OF_AN_UPDATE = 0.01
_CLOCKS = ("tokens_per_second", "data_wait_seconds", "watchdog.*")
# Terms that cancel to zero when summed in one order can leave a last bit in another.
_LAYOUT_DEPENDENT = ("num_zeros",)
_LOST = (
    "Return it from state_dict, the same on every rank, and take it back in load_state_dict. "
    "If it may start afresh, pass {!r} to --ignore."
)


class _Absent:
    def __repr__(self) -> str:
        return "absent"


ABSENT = _Absent()


def label(hook: str, path: str) -> str:
    """How `ignore` names a value: `guard._recent`, or for a key of its state `guard.recent`."""
    name = re.match(r"\w*", path.removeprefix("state_dict()[").lstrip("'\""))
    return f"{hook}.{name[0] if name else ''}"


@dataclass
class Comparer:
    ignore: Collection[str]
    """Globs of metrics, and of hooks' values by their labels."""
    unsteady: set[str] = field(default_factory=set)
    """Those that differ between two identical runs, as times do."""

    def learn_unsteady(self, one: Trace, other: Trace) -> None:
        names: set[str] = set()
        for a, b in zip(one.steps, other.steps, strict=False):
            names |= {name for name, *_ in _unequal(a.metrics, b.metrics, both=True)}
            for ours, theirs in zip(a.hooks, b.hooks, strict=True):
                names |= _labels(ours.saved | ours.working, theirs.saved | theirs.working)
        self.unsteady |= set(filter(self._counts, names))

    def first(
        self, expected: Trace, trial: Trace, exact: bool, start: int = 0
    ) -> Difference | None:
        """`trial` follows `start` steps, repeats included. If `exact`, it has the same ranks."""
        is_cut = trial.ending.startswith("interrupted")
        wanted = expected.steps[start:][: len(trial.steps) if is_cut else None]
        for a, b in zip(wanted, trial.steps, strict=False):
            is_the_stop = is_cut and b is trial.steps[-1]  # where hooks may do more
            for place, hook, detail in self._differences(a, b, exact, expected.is_fp32):
                if not (is_the_stop and place == "metrics"):
                    return Difference(place=place, step=b.step, hook=hook, detail=detail)
        if len(wanted) != len(trial.steps):
            detail = f"It took {len(trial.steps)} steps, not {len(wanted)}: {trial.ending}."
            return Difference(place="data", step=start + len(trial.steps), detail=detail)
        return None

    def lost_state(self, unbroken: Trace, stopped: Trace, resumed: Trace) -> dict[str, Difference]:
        """By hook: a value that training changes, a resume resets, and no step brings back."""
        lost: dict[str, Difference] = {}
        has_gone_on = resumed.steps and len(unbroken.steps) > len(stopped.steps)
        for rank in range(len(resumed.at_start) if has_gone_on else 0):
            at_risk = set(filter(self._counts, _carried_over(unbroken, stopped, resumed, rank)))
            before, after = stopped.at_end[rank].working, resumed.at_start[rank].working
            where = f" on rank {rank}" * (len(resumed.at_start) > 1)
            for (hook, path), was, now in _unequal(before, after):
                if hook not in lost and (name := label(hook, path)) in at_risk:
                    detail = f"{path} is {_show(was)}{where} at the stop, "
                    detail += f"and {_show(now)} after the resume."
                    step, advice = resumed.steps[0].step, _LOST.format(name)
                    lost[hook] = Difference(place="state", step=step, detail=detail, advice=advice)
        return lost

    def _counts(self, name: str) -> bool:
        globs = (*_CLOCKS, *self.ignore)
        return name not in self.unsteady and not any(fnmatchcase(name, glob) for glob in globs)

    def _differences(
        self, a: StepTrace, b: StepTrace, exact: bool, is_fp32: bool
    ) -> Iterator[tuple[Place, str | None, str]]:
        yield from (("data", None, detail) for detail in _data_differences(a, b))
        if not (exact or is_fp32):
            return
        if not _agree(a.loss, b.loss, 0 if exact else _LOSS_TOLERANCE):
            yield "loss", None, _instead("The loss", a.loss, b.loss)
        tolerance = 0 if exact else _TOLERANCE
        if a.gradient_norms and b.gradient_norms:
            for name, *values in _unequal(a.gradient_norms, b.gradient_norms, tolerance):
                yield "gradients", None, _instead(f"The gradient norm of {name}", *values)
        if (a.skipped is None) != (b.skipped is None):
            which = "this run" if a.skipped is None else "the reference"
            yield "weights", None, f"Only {which} skips the update: {a.skipped or b.skipped}."
        for hook, name in sorted(a.tensors.keys() | b.tensors.keys(), key=_weights_first):
            ours, theirs = a.tensors.get((hook, name)), b.tensors.get((hook, name))
            if detail := _tensor_difference(name, ours, theirs, exact, is_weight=hook is None):
                yield "weights" if hook is None else "state", hook, detail
        yield from self._state_differences(a.hooks[0].saved, b.hooks[0].saved, tolerance)
        for name, *values in _unequal(a.metrics, b.metrics, tolerance):
            if self._counts(name) and (exact or name not in _LAYOUT_DEPENDENT):
                yield "metrics", None, _instead(name, *values)

    def _state_differences(
        self, a: Leaves, b: Leaves, tolerance: float
    ) -> Iterator[tuple[Place, str, str]]:
        for (hook, path), *values in _unequal(a, b, tolerance):
            if self._counts(label(hook, path)):
                yield "state", hook, _instead(path, *values)


def _carried_over(unbroken: Trace, stopped: Trace, resumed: Trace, rank: int) -> set[str]:
    """The labels of values that training changes, and that still differ a step after the resume."""
    later, at_stop = unbroken.steps[len(stopped.steps) :], stopped.at_end[rank].working
    wanted, got = later[0].hooks[rank].working, resumed.steps[0].hooks[rank].working
    labels = _labels(unbroken.at_start[rank].working, at_stop) & _labels(wanted, got)
    for a, b in zip(later, resumed.steps, strict=False):
        if a.in_evaluation and b.in_evaluation:
            # What steps leave alone and an evaluation begins anew is that one's scratch.
            kept = _labels(a.in_evaluation[rank].working, b.in_evaluation[rank].working)
            return labels & (kept | _labels(at_stop, wanted))
    return labels


def _labels(a: Leaves, b: Leaves) -> set[str]:
    """Of the values that differ."""
    return {label(*key) for key, *_ in _unequal(a, b)}


def _weights_first(key: tuple[str | None, str]) -> tuple[str, str]:
    return key[0] or "", key[1]


def _data_differences(a: StepTrace, b: StepTrace) -> Iterator[str]:
    if a.sample_ids != b.sample_ids:
        yield _instead("The batch of samples", a.sample_ids, b.sample_ids)
    for name in sorted(a.rows.keys() | b.rows.keys()):
        if odd := set(a.rows.get(name, ())) ^ set(b.rows.get(name, ())):
            yield f"The model gets other {name} for sample {min(odd)[0]}."


def _tensor_difference(name: str, a: Any, b: Any, exact: bool, is_weight: bool) -> str | None:
    if a is None or b is None or a.shape != b.shape:
        return f"Only one of the runs has {name}, or has it in this shape."
    if np.array_equal(a, b, equal_nan=True):
        return None
    gap, size = _root_mean_square(a - b), _root_mean_square(a)
    allowed = _SHARE_OF_AN_UPDATE * LEARNING_RATE * max(1.0, size)
    if not exact and gap <= (allowed if is_weight else max(10 * _TOLERANCE * size, _FLOOR**2)):
        return None
    return f"The values of {name} are off by {gap:.2g} (root mean square), in about {size:.2g}."


def _root_mean_square(values: Any) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))


def _unequal(
    a: dict[Any, Any], b: dict[Any, Any], tolerance: float = 0, both: bool = False
) -> Iterator[tuple[Any, Any, Any]]:
    for key in [key for key in a if key in b] if both else a | b:
        if not _agree(ours := a.get(key, ABSENT), theirs := b.get(key, ABSENT), tolerance):
            yield key, ours, theirs


def _agree(a: Any, b: Any, tolerance: float) -> bool:
    if not all(isinstance(each, int | float | np.ndarray) for each in (a, b)):
        return type(a) is type(b) and a == b
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    if np.shape(a) != np.shape(b):
        return False
    largest = np.abs(np.nan_to_num(a, posinf=0, neginf=0)).max(initial=0)
    allowed = tolerance and max(tolerance * largest, _FLOOR)
    return bool(np.allclose(a, b, rtol=0, atol=allowed, equal_nan=True))


def _instead(subject: str, expected: Any, got: Any) -> str:
    return f"{subject} is {_show(got)}, where the reference has {_show(expected)}."


def _show(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return np.array2string(value, threshold=6, edgeitems=2).replace("\n", "")
    return f"{value:.9g}" if isinstance(value, float) else f"{value!r:.80}"
