"""Which differences between two traces `verify` reports."""

import pytest

from megatron_bridge.testing.verification.comparing import TraceComparer
from megatron_bridge.testing.verification.trace import Snapshot, StepTrace, Trace


def trace_of(metrics):
    return Trace(steps=[StepTrace(step=1, sample_ids=(0,), hooks=[Snapshot()], metrics=metrics)])


@pytest.mark.parametrize(
    ("metric", "same_layout", "is_reported"),
    [("num_zeros", False, False), ("num_zeros", True, True), ("num_outliers", False, True)],
)
def test_a_gradient_may_round_to_zero_in_another_layout(metric, same_layout, is_reported):
    expected, trial = trace_of({metric: 0.0}), trace_of({metric: 1.0})
    difference = TraceComparer(ignore=()).first(expected, trial, exact=same_layout)
    assert (difference is not None) == is_reported
