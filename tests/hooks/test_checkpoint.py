"""Which checkpoints a resumed job keeps when the options are not the earlier job's."""

import pytest
from support import saved_steps

from megatron_bridge.hooks import EMA, Checkpoint
from megatron_bridge.testing import Interrupt

SMALL = {"model.num_layers": 1, "train.micro_batch_size": 8}


def job(workspace, steps, options, hooks=()):
    here = {"run_dir": workspace.folder / "run", "train.train_iters": steps}
    workspace.fit(SMALL, here, {"hooks.checkpoint": {"every": 1, **options}}, hooks=hooks)
    return saved_steps(here["run_dir"])


def test_leaving_out_keep_deletes_nothing_that_it_kept_until_asked(workspace, notices):
    assert job(workspace, 4, {"keep": None}) == "1 2 3 4"
    assert job(workspace, 8, {}) == "1 2 3 4 6 7 8"
    assert "hooks.checkpoint.keep: null -> 3" in notices.text
    assert "Keeping 4 checkpoints that an earlier job's `keep` kept" in notices.text
    assert job(workspace, 9, {}) == "1 2 3 4 7 8 9"
    assert job(workspace, 10, {"keep": 2}) == "9 10"
    assert "will delete the checkpoints of steps 1, 2, 3, 4, 7." in notices.text


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"keep": 4}, {}, "2 3 4 5 7 8 9"),
        ({"keep": 1}, {}, "7 8 9"),
        ({"keep": 1, "keep_every": 2}, {"keep": 1}, "2 4 9"),
    ],
)
def test_each_option_protects_what_it_kept(workspace, first, second, expected):
    job(workspace, 5, first)
    assert job(workspace, 9, second) == expected


def test_the_options_of_a_hook_from_python_count_too(workspace):
    job(workspace, 4, {}, hooks=[Checkpoint(every=1, keep=None)])
    assert job(workspace, 6, {}) == "1 2 3 4 5 6"


def test_stopping_a_job_that_would_prune_more_loses_nothing(workspace):
    job(workspace, 3, {"keep": None})
    assert job(workspace, 9, {"every": 9, "keep": 1}, hooks=[Interrupt(at=4)]) == "1 2 3 4"
    assert job(workspace, 5, {"keep": None}) == "1 2 3 4 5"


def test_forgetting_an_override_falls_back_on_the_file_and_deletes_nothing(workspace, notices):
    text = workspace.file.read_text()
    workspace.file.write_text(text.replace("hooks: {", "hooks: {checkpoint: {keep: 2}, "))
    job(workspace, 3, {"keep": None})
    assert job(workspace, 6, {}) == "1 2 3 5 6"
    assert "hooks.checkpoint.keep: null -> 2" in notices.text
    assert job(workspace, 7, {}) == "1 2 3 6 7"
    workspace.file.write_text(text.replace("hooks: {", "hooks: {checkpoint: {keep: 1}, "))
    assert job(workspace, 8, {}) == "8"


class NeverPrunes(Checkpoint):
    def on_checkpoint_saved(self, event): ...


class KeepsAll(Checkpoint):
    def to_keep(self, checkpoints):
        return list(checkpoints)


@pytest.mark.parametrize("kind", [NeverPrunes, KeepsAll])
def test_what_a_subclass_kept_stays_with_it_and_without_it(workspace, kind):
    job(workspace, 4, {}, hooks=[kind(every=1)])
    assert job(workspace, 5, {}, hooks=[kind(every=1)]) == "1 2 3 4 5"
    assert job(workspace, 9, {}) == "1 2 3 4 5 7 8 9"


def test_a_changed_option_of_a_hook_from_python_is_announced(workspace, notices):
    job(workspace, 1, {}, hooks=[EMA(decay=0.9)])
    job(workspace, 2, {}, hooks=[EMA(decay=0.5)])
    assert "hooks.ema.decay: 0.9 -> 0.5" in notices.text
    assert "warmup" not in notices.text
