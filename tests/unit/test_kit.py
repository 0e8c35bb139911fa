"""The recorder, and the kit's refusals, without a run."""

from dataclasses import dataclass
from pathlib import Path

import pytest

from megatron_bridge import InputError, events
from megatron_bridge.testing import EventRecorder, fit_on_ranks, tiny_recipe, verify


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
