"""Runs that go on with other data: their rows on real ranks, and in the `data` command."""

import shutil

import pytest
from support import Probe, documents, fit, in_one_launch, json_lines, prose

from megatron_bridge import HookError, InputError
from megatron_bridge.planning.plan import open_data
from megatron_bridge.planning.replay import samples_of_step
from megatron_bridge.testing import Interrupt

SAVES = {"model.num_layers": 2, "hooks.checkpoint": {"every": 2, "background": False}}


class Rows(Probe):
    """This rank's rows without their padding, by step. A repeated step replaces the first."""

    def on_step_start(self, event):
        self._seen.append((event.step, []))

    def on_loss_ready(self, event):
        rows = zip(event.batch.tokens, event.batch.loss_mask, strict=True)
        self._seen[-1][1].extend(tokens[mask > 0].tolist() for tokens, mask in rows)


class RollsBack(Probe):
    at: int
    to: int
    skip_data: bool = False

    def on_step_end(self, event):
        if event.step == self.at and not event.run.rollbacks:
            event.run.request_rollback("a test asked", skip_data=self.skip_data, before=self.to + 1)


class FailsAfterTheRollback(Probe):
    def on_step_start(self, event):
        assert not event.run.rollbacks


@pytest.fixture
def sources(workspace):
    for number in range(3):
        workspace.write(f"stream/{number}.jsonl", json_lines(documents(60, number)))
    paths = {name: workspace.write(f"{name}.txt", name + prose(2000)) for name in ("web", "new")}
    sources = {name: {"path": path, "weight": 1} for name, path in paths.items()}
    return sources | {
        "stream": {"path": workspace.folder / "stream", "streaming": True, "weight": 2}
    }


def test_a_resume_with_another_source_equals_the_unbroken_run_and_rolls_back(workspace, sources):
    old = [sources["stream"], sources["web"]]
    new = [*old, sources["new"] | {"weight": {0: 0, 32: 3}}]
    final = SAVES | {
        "data.train": new,
        "data.valid": sources["new"]["path"],
        "train.train_iters": 7,
    }
    first = {"data.train": old, "data.valid": sources["web"]["path"]}
    here = {"run_dir": workspace.fit(final, first, hooks=[Interrupt(at=4)])[0].result.directory}
    (resumed,) = workspace.fit(final, here, hooks=[RollsBack(at=6, to=2)])
    (unbroken,) = workspace.fit(final)
    assert resumed.history[2:] == unbroken.history[2:]
    assert resumed.result.progress.epoch_size == unbroken.result.progress.epoch_size
    assert resumed.metrics[-1]["source/new/epochs"] == 12 / 125


def test_a_resume_says_that_a_new_source_lengthens_a_run_in_epochs(workspace, sources, notices):
    run = {"model.num_layers": 1, "train.train_iters": None, "train.train_epochs": 0.1}
    (first,) = workspace.fit(run, {"data.train": [sources["web"]]}, hooks=[Interrupt(at=1)])
    run |= {"data.train": [sources["web"], sources["new"] | {"weight": 0}]}
    (resumed,) = workspace.fit(run, {"run_dir": first.result.directory})
    assert (first.result.progress.total_steps, resumed.result.step) == (2, 4)
    assert "an epoch had 125 samples and now has 250, which changes train_epochs" in notices.text


@pytest.mark.parametrize("change", ["added", "removed"])
def test_a_kill_after_a_rollback_to_a_checkpoint_with_other_sources(workspace, sources, change):
    before = [sources["web"], sources["stream"]]
    after = [sources["new"] | {"weight": {0: 0, 16: 3}}, *before]
    if change == "removed":
        before, after = after, before
    run = SAVES | {"model.num_layers": 1, "data.train": before}
    first = workspace.fit(run, hooks=[Interrupt(at=2)])[0].result.directory
    copy = shutil.copytree(first, workspace.folder / "copy")
    run |= {"data.train": after}
    rolls_back = {"at": 3, "to": 2, "skip_data": True}
    (unbroken,) = workspace.fit(run, {"run_dir": copy}, hooks=[RollsBack(**rolls_back), Rows()])
    run |= {"run_dir": first}
    with pytest.raises(HookError):
        workspace.fit(run, hooks=[RollsBack(**rolls_back), FailsAfterTheRollback()])
    (resumed,) = workspace.fit(run, hooks=[RollsBack(**rolls_back), Rows()])
    assert resumed.seen == unbroken.seen[1:]


@pytest.mark.slow
def test_a_branch_with_another_length_has_the_same_rows_on_any_ranks(workspace, sources):
    data = SAVES | {"data": {"shuffle_buffer": 25, "readers": 3, "packing": True}}
    trunk = {"data.train": [sources["web"], sources["stream"]], "train.train_iters": 2}
    changed = {
        "branch_from": workspace.fit(data, trunk)[0].checkpoint(),
        "data.train": [sources["stream"], sources["new"], sources["web"]],
        "model.seq_length": 32,
        "train.train_iters": 7,
        "hooks.checkpoint.keep": 1,
    }
    (alone,) = fit(workspace.recipe(data, changed), [Rows()])
    recipe = workspace.recipe(data, changed)
    ranks = in_one_launch({"first": (recipe, [Interrupt(at=3), Rows()])}, nproc=2)
    (_, left), (_, right) = (each["first"].seen[0] for each in ranks)
    (rest,) = fit(recipe, [RollsBack(at=4, to=2), Rows()])
    assert (3, left + right) == alone.seen[0]
    assert dict(rest.seen) | {3: left + right} == dict(alone.seen)

    recipe, corpus = open_data(alone.result.directory / "recipe.yaml", ())
    for step, rows in alone.seen:
        shown = samples_of_step(recipe, corpus, step)
        trained = [[t for t, m in zip(e.tokens, e.loss_mask, strict=True) if m] for e in shown]
        assert trained == rows
    with pytest.raises(InputError, match="branched off after step 2"):
        samples_of_step(recipe, corpus, 2)
