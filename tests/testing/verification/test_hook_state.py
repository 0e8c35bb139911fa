"""How `verify` reads a hook's attributes, and which of them it calls lost."""

import logging
from types import SimpleNamespace

import numpy as np
import pytest

from megatron_bridge import Hook
from megatron_bridge.testing.verification.comparing import TraceComparer
from megatron_bridge.testing.verification.hook_state import working_leaves
from megatron_bridge.testing.verification.trace import Snapshot, StepTrace, Trace


def test_the_authors_own_objects_are_looked_into_and_a_librarys_are_not():
    class Mean:
        def __init__(self):
            self.count, self.more = 3, SimpleNamespace(total=1.5)

    class Guard(Hook):
        pass

    hook = Guard()
    hook._mean, hook._log, hook._draw = Mean(), logging.getLogger(), np.random.RandomState(0)
    before = {path: value for path, value in working_leaves(hook) if path.startswith("_")}
    assert before.keys() == {"_mean.count", "_mean.more.total", "_draw"}
    hook._draw.rand()
    assert dict(working_leaves(hook))["_draw"] != before["_draw"]


def held(value):
    return [Snapshot(working={("guard", "_value"): value})]


def run_on(at_step_end, in_evaluation):
    return StepTrace(2, (), hooks=held(at_step_end), in_evaluation=held(in_evaluation))


@pytest.mark.parametrize(
    ("unbroken", "resumed", "is_lost"),
    [
        pytest.param((7, 9), (0, 9), False, id="an evaluation's tally"),
        pytest.param((7, 7), (0, 0), True, id="the best loss so far"),
        pytest.param((8, 9), (1, 9), True, id="a window that fills again"),
    ],
)
def test_what_each_evaluation_begins_anew_is_not_lost(unbroken, resumed, is_lost):
    first = StepTrace(1, ())
    lost = TraceComparer(ignore=()).lost_state(
        Trace([first, run_on(*unbroken)], at_start=held(0)),
        Trace([first], at_end=held(7)),
        Trace([run_on(*resumed)], at_start=held(0)),
    )
    assert bool(lost) == is_lost
    assert all("'guard._value' to --ignore" in each.advice for each in lost.values())
