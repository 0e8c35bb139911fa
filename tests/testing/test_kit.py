"""The event recorder, the kit's refusals and its reading of tracebacks."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from megatron_bridge import Hook, InputError, events
from megatron_bridge.launch.local import RankError
from megatron_bridge.testing import (
    EventRecorder,
    Interrupt,
    fit_on_ranks,
    tiny_recipe,
    verify,
)
from megatron_bridge.testing.verification.attribution import explain_failure


def test_the_recorder_keeps_paths_and_nones_and_any_field_may_be_called_batch():
    @dataclass(frozen=True)
    class _Chosen(events.Event):
        batch: int
        reason: str | None

    recorder = EventRecorder()
    recorder.record(_Chosen(3, None, run=object()))
    recorder.record(events.CheckpointSaved(run=object(), step=1, path=Path("here")))
    assert recorder.values(_Chosen, "batch", "reason") == [(3, None)]
    assert recorder.values(events.CheckpointSaved, "path") == [Path("here")]


def test_a_lone_hook_and_no_ranks_are_refused(tmp_path):
    recipe = tiny_recipe(tmp_path)
    for function in (verify, fit_on_ranks):
        with pytest.raises(InputError, match="in a list"):
            function(recipe, EventRecorder())
    with pytest.raises(InputError, match="1 or more"):
        fit_on_ranks(recipe, nproc=0)


FORK, LIBRARY = "/env/site-packages/fork/loss.py", "/env/site-packages/library/core.py"


@pytest.mark.parametrize(
    ("inner_frames", "named"),
    [
        (["/home/hook.py", "/home/helper.py", torch.__file__], "/home/helper.py"),
        (["/home/hook.py", LIBRARY, "library/_fast.pyx"], "/home/hook.py"),
        ([FORK, LIBRARY, json.__file__], FORK),
    ],
)
@pytest.mark.parametrize("caught_in", [[], [LIBRARY]])
def test_a_failure_is_put_at_the_users_line_installed_or_not(
    tmp_path, inner_frames, named, caught_in
):
    header = "Traceback (most recent call last):"
    caught = [f'{header}\n  File "{file}", line 5, in h\nKeyError: 1\n' for file in caught_in]
    frames = [f'  File "{file}", line 3, in f' for file in ("<string>", events.__file__)]
    frames += [f'  File "{file}", line 7, in g' for file in inner_frames]
    error = RankError("\n".join([*caught, header, *frames, "OSError: no"]))
    assert explain_failure(error, tmp_path, 2).detail == f"OSError: no ({named}, line 7)"


def test_the_recorder_comes_back_from_each_rank_with_events_defined_after_it(tmp_path):
    recorder = EventRecorder()

    @dataclass(frozen=True)
    class RankSpoke(events.Event):
        rank: int

    class Speaker(Hook):
        def on_train_start(self, event):
            event.run.emit(RankSpoke, rank=event.run.ranks.rank)

    recipe = tiny_recipe(tmp_path / "run")
    stopped = fit_on_ranks(recipe, [recorder, Speaker(), Interrupt(at=3)], nproc=2)
    assert [each.hooks[0].values(RankSpoke, "rank") for each in stopped] == [[0], [1]]
    assert stopped[1].hooks[0].values("TrainEnd", "state") == ["interrupted"]
    assert not recorder.recorded

    (resumed,) = fit_on_ranks(recipe, [recorder])
    assert recorder.names(events.CheckpointLoaded, "StepEnd") == ["CheckpointLoaded", "StepEnd"]
    assert recorder.values(events.StepEnd, "step", "loss") == [(4, resumed.column("loss")[-1])]
    assert resumed.column("step") == [1, 2, 3, 4]
