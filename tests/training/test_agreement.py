"""Large jobs reduce what one node's ranks gather, with the same result."""

import functools
import itertools
import math
import random
from typing import ClassVar

import numpy as np
import pytest
from support import on_ranks
from test_requests import CountsCollectives, LogsUnevenly

from megatron_bridge import Hook, Trainer
from megatron_bridge.training.agreement import exchange
from megatron_bridge.training.agreement.metric_columns import MetricColumns
from megatron_bridge.training.agreement.metrics import MetricKey, Tally


def rows_of(values, reduce):
    columns = MetricColumns()
    columns.add(key := MetricKey("x", reduce))
    tallies = [{} if value is None else {key: Tally(reduce, value, 1.0)} for value in values]
    return columns, [(columns.extremes if key.is_extreme else columns.sums)(t) for t in tallies]


def test_a_sum_does_not_depend_on_the_order_of_the_ranks():
    draw = random.Random(0)
    for _ in range(100):
        values = [draw.uniform(-1, 1) * 10 ** draw.randint(-2, 2) for _ in range(4)]
        columns, rows = rows_of(values, "sum")
        for order in itertools.permutations(rows):
            ((_, tally),) = columns.read_sums(functools.reduce(np.add, order))
            assert tally.total == math.fsum(values)


@pytest.mark.parametrize(("reduce", "formula"), [("max", np.max), ("min", np.min)])
def test_extremes_keep_signs_infinities_and_nan(reduce, formula):
    choices = None, -math.inf, -2.5, -1e-300, 0.0, 3.0, math.inf, math.nan
    for values in itertools.product(choices, repeat=2):
        columns, rows = rows_of(values, reduce)
        found = [tally.total for _, tally in columns.read_extremes(np.maximum(*rows))]
        logged = [value for value in values if value is not None]
        np.testing.assert_equal(found, [formula(logged)] if logged else [])


class CountsWithoutSeeingGradients(CountsCollectives):
    on_gradients_ready: ClassVar = None


class LogsLate(Hook):
    def on_step_end(self, event):
        event.run.log("peak", event.run.ranks.rank, reduce="max")
        event.run.log("total", event.run.ranks.rank, reduce="sum")


class StopsEverywhere(Hook):
    def on_step_end(self, event):
        if event.step == 3 and event.run.ranks.rank:
            event.run.request_stop("enough")


def fit_as_a_large_job(jobs, placement):
    exchange._MOST_RANKS_TO_GATHER = 0
    return [(Trainer(recipe, hooks, placement=placement).fit(), hooks) for recipe, hooks in jobs]


@pytest.mark.engine
def test_the_all_reduce_gives_the_same_metrics_in_three_collectives_a_step(workspace):
    all_hooks = [
        [LogsUnevenly(), StopsEverywhere()],
        [CountsCollectives()],
        [LogsLate(), CountsWithoutSeeingGradients()],
    ]
    jobs = [(workspace.recipe({"parallel.pp": 4}), hooks) for hooks in all_hooks]
    for (result, _), *counted in on_ranks(functools.partial(fit_as_a_large_job, jobs), 4):
        expected = {"mean": -19 / 3, "sum": -19, "max": -3, "min": -12, "norm": 13}
        assert {name: result.metrics[name] for name in expected} == pytest.approx(expected)
        assert result.reason == "enough (stops_everywhere, rank 1)"
        assert [hooks[-1].seen[2:] for _, hooks in counted] == [[3, 3], [3, 3]]
        assert (counted[1][0].metrics["peak"], counted[1][0].metrics["total"]) == (3, 6)
