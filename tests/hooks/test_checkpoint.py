"""Which checkpoints a resumed job keeps when the options are not the earlier job's."""

import pytest
from support import saved_steps

from megatron_bridge.hooks import Checkpoint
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
