"""`request_blend` and `request_skip_data` in real runs, against recipes with the same order."""

import math
import re
import shutil
from typing import Any

import pytest
from support import Probe, documents, fit, in_one_launch, json_lines, prose

from megatron_bridge import HookError, InputError
from megatron_bridge.planning.plan import open_data
from megatron_bridge.planning.replay import samples_of_step
from megatron_bridge.testing import Interrupt

SMALL = {"model.num_layers": 2, "train.train_iters": 8, "data.shuffle_buffer": 9}
TO_CODE, TO_WEB = {"web": 1, "code": 7}, {"web": 1}


class Asks(Probe):
    """Makes each of `calls`, by event and step, on the last rank or on all."""

    calls: dict[tuple[str, int], list[tuple[str, Any]]]
    on_all_ranks: bool = False

    def ask(self, event):
        run = event.run
        if self.on_all_ranks or run.ranks.rank == run.ranks.world_size - 1:
            for name, argument in self.calls.get((event.handler, run.progress.step), ()):
                if not run.rollbacks:
                    getattr(run, f"request_{name}")(argument)

    on_train_start = on_step_start = on_step_end = on_metrics_ready = on_last_step = ask


class Ids(Probe):
    def on_step_start(self, event):
        self._seen.append((event.step, list(event.sample_ids)))


def ids_of(*outcomes):
    """In the order of the steps, less those that were rolled back."""
    by_step = {step: ids for each in outcomes for step, ids in each.seen}
    return [each for step in sorted(by_step) for each in by_step[step]]


def shown_ids(directory, steps=range(1, 9)):
    recipe, corpus = open_data(directory / "recipe.yaml", ())
    return [each.sample_id for step in steps for each in samples_of_step(recipe, corpus, step)]


@pytest.fixture(scope="module")
def recipe(shared_workspace):
    web = shared_workspace.write("web.txt", prose(3000))
    code = shared_workspace.write("code.jsonl", json_lines(documents(300)))

    def make(*overrides, web_weight=1, code_weight=1):
        train = [
            {"path": web, "weight": web_weight},
            {"path": code, "weight": code_weight, "streaming": True},
        ]
        return shared_workspace.recipe(SMALL, {"data.train": train}, *overrides)

    return make


def steering():
    """The request in `MetricsReady` is deferred, and waits in the checkpoint of step 4."""
    calls = {
        ("on_step_start", 2): [("blend", TO_WEB), ("blend", TO_CODE)],
        ("on_step_end", 3): [("skip_data", 5)],
        ("on_metrics_ready", 4): [("blend", TO_WEB), ("skip_data", 3)],
    }
    on_all = {("on_step_end", 3): [("skip_data", 4)], ("on_step_end", 2): [("blend", TO_CODE)]}
    return Asks(calls=calls), Asks(calls=on_all, on_all_ranks=True)


@pytest.fixture(scope="module")
def steered(recipe):
    return run(recipe({"hooks.checkpoint": {"every": 4, "keep": 1}}), *steering())


def run(recipe, *hooks):
    return fit(recipe, [*hooks, Ids()])[0]


def test_requests_give_the_samples_of_a_schedule_less_those_skipped(recipe, steered):
    longer = {"train.train_iters": 9, "data.prefetch": 0}
    scheduled = ids_of(run(recipe(longer, code_weight={0: 1, 16: 7, 48: 0})))
    assert ids_of(steered) == scheduled[:24] + scheduled[29:45] + scheduled[48:]
    logged = ("source/web/weight", "source/code/weight", "data/skipped_samples")
    assert [[line.get(name) for name in logged] for line in steered.metrics[1:7]] == [
        [None, None, None],
        [1, 7, None],
        [None, None, 5],
        [None, None, None],
        [1, 0, 8],
        [None, None, None],
    ]
    assert steered.result.progress.samples == 64


def test_one_ranks_requests_hold_for_all_and_across_resumes(recipe, steered):
    here = recipe().run_dir
    jobs = {
        stop: (recipe({"run_dir": here}, layout), [*steering(), Interrupt(at=stop), Ids()])
        for stop, layout in [(3, {}), (4, {"parallel.pp": 2}), (9, {})]
    }
    for outcomes in in_one_launch(jobs, nproc=2):
        assert ids_of(*outcomes.values()) == ids_of(steered)
    for line, expected in zip(outcomes[9].history, steered.history, strict=True):
        assert line == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("lost", ["checkpoints", "metrics.jsonl"])
def test_the_data_command_follows_the_requests(steered, tmp_path, lost):
    copy = shutil.copytree(steered.result.directory, tmp_path / "run")
    (copy / lost).rename(tmp_path / lost)
    recipe, corpus = open_data(copy / "recipe.yaml", {"run_dir": copy})
    shown = [each for step in range(1, 9) for each in samples_of_step(recipe, corpus, step)]
    assert [each.sample_id for each in shown] == ids_of(steered)


class RollsBack(Probe):
    skip_data: bool
    then: dict[str, float] | None = None

    def on_step_end(self, event):
        if event.step == 5 and not event.run.rollbacks:
            event.run.request_rollback("a test asked", skip_data=self.skip_data, before=3)
            if self.then:
                event.run.request_blend(self.then)


def rolled_back(recipe, *more, **options):
    asks = Asks(calls={("on_step_end", 3): [("blend", TO_WEB), ("skip_data", 2)]})
    return fit(recipe, [asks, RollsBack(**options), *more, Ids()])[0]


SAVES = {"hooks.checkpoint": {"every": 2, "background": False}}


def test_a_rollback_undoes_requests(recipe):
    outcome = rolled_back(recipe(SAVES), skip_data=False)
    assert outcome.seen[3][1] != outcome.seen[6][1]
    assert outcome.history == run(recipe(SAVES)).history


def test_after_a_rollback_that_skips_data_no_source_repeats_a_sample(recipe):
    outcome = rolled_back(recipe(SAVES), skip_data=True)
    taken = [each for _, ids in outcome.seen for each in ids]
    assert len(set(taken)) == len(taken) == 11 * 8
    assert outcome.metrics[-1]["source/web/epochs"] == (12 + 1 + 16 + 24) / 187
    assert shown_ids(outcome.result.directory) == ids_of(outcome)


class FailsAfterTheRollback(Probe):
    def on_step_start(self, event):
        if event.run.rollbacks:
            raise RuntimeError("a node is lost")


@pytest.mark.slow
def test_the_blend_of_the_hook_that_rolls_back_outlasts_it_and_a_kill(recipe):
    options = {"skip_data": True, "then": {"code": 1}}
    unbroken, broken = rolled_back(recipe(SAVES), **options), recipe(SAVES)
    assert min(ids_of(unbroken)[16:]) >= 187
    with pytest.raises(HookError, match="a node is lost"):
        rolled_back(broken, FailsAfterTheRollback(), **options)
    assert shown_ids(broken.run_dir) == ids_of(unbroken)
    assert rolled_back(broken, **options).history == unbroken.history


def test_with_fixed_shares_every_batch_has_the_requested_mixture(recipe):
    asks = Asks(calls={("on_train_start", 0): [("skip_data", 3), ("blend", {"web": 3, "code": 1})]})
    outcome = run(recipe({"data.fixed_shares": True, "train.train_iters": 3}), asks)
    assert [sum(each < 187 for each in ids) for _, ids in outcome.seen] == [6, 6, 6]


def test_a_smaller_batch_cannot_round_a_requested_share_to_nothing(recipe):
    fixed = {"data.fixed_shares": True, "train.train_iters": 2}
    asks = Asks(calls={("on_step_end", 1): [("blend", TO_CODE)]})
    trunk = run(recipe(fixed), asks, Interrupt(at=1)).result.directory
    smaller = fixed | {"train.global_batch_size": 2}
    for key in "run_dir", "branch_from":
        with pytest.raises(InputError, match=r"a hook asked for.*web would get none of every 2"):
            fit(recipe(smaller, {key: trunk}))
    reweighted = run(recipe(smaller, {"branch_from": trunk}, code_weight=0))
    assert max(ids_of(reweighted)) < 187


def test_two_hooks_cannot_ask_for_different_blends(recipe):
    one, other = (Asks(calls={("on_step_end", 1): [("blend", w)]}) for w in (TO_WEB, TO_CODE))
    message = "'one' calls request_blend({'web': 1.0}) and hook 'other' calls request_blend({'web'"
    with pytest.raises(InputError, match=re.escape(message)):
        fit(recipe(), {"one": one, "other": other})


def test_a_bad_request_says_what_to_change(recipe):
    class Mistakes(Probe):
        def on_train_start(self, event):
            for argument, message in [
                ({"webb": 1}, "has no source 'webb'. Did you mean web"),
                ({"web": -1}, "the weight of 'web' is -1"),
                ({"web": math.nan}, "the weight of 'web' is nan"),
                ({"web": "1"}, "the weight of 'web' is '1'"),
                ({"web": 0}, "every weight is 0"),
                ({}, "every weight is 0"),
                ([1, 1], "takes weights by the sources' names"),
                ({"web": 99, "code": 1}, "code would get none of every 8 samples"),
            ]:
                with pytest.raises(InputError, match=message):
                    event.run.request_blend(argument)
            for samples in -1, 1.5, True, 10**13:
                with pytest.raises(InputError, match="takes a whole number of samples"):
                    event.run.request_skip_data(samples)

        def on_last_step(self, event):
            event.run.request_skip_data(1)

    with pytest.raises(InputError, match="this job reads no more data"):
        fit(recipe({"data.fixed_shares": True, "train.train_iters": 1}), [Mistakes()])
