"""Stop anywhere, resume anywhere."""

import json
import math
import pickle
import re
import shutil

import pytest
import torch
from support import (
    DP2,
    ONE_RANK,
    PP2_DP2,
    PP2_VPP2,
    TP2,
    Probe,
    Weights,
    adam_states,
    flip_a_byte,
    read_status,
    read_tensors,
    same_weights,
    saved_steps,
    weights_at,
)

from megatron_bridge import Hook, HookError, InputError, RecipeError, Trainer
from megatron_bridge.testing import EventRecorder, Interrupt

pytestmark = pytest.mark.slow


@pytest.fixture
def here(workspace):
    """The setting that makes several fits one run."""
    return {"run_dir": workspace.folder / "one-run"}


class Remembers(Hook):
    """Has state of every kind, which feeds back into training."""

    _state: dict | None = None

    def on_train_start(self, event):
        self._state = self._state or {"best": math.inf, "by_step": {}, "sum": torch.zeros(2)}

    def on_gradients_ready(self, event):
        squares = event.run.parameter_state("squares")
        for name, gradient in squares.gradients.items():
            squares[name] += gradient.square()
        self._state["best"] = min(self._state["best"], event.loss)
        self._state["by_step"][event.step] = (event.loss, float(torch.rand(())))
        self._state["sum"] += event.grad_norm
        if len(self._state["by_step"]) % 4 == 3:
            event.skip("every fourth")

    def state_dict(self):
        return self._state

    def load_state_dict(self, state):
        self._state = state


def assert_same_checkpoint(left, right):
    assert same_weights(read_tensors(left), read_tensors(right))
    left, right = (json.loads((each / "manifest.json").read_text()) for each in (left, right))
    assert left["progress"] | {"seconds": 0} == right["progress"] | {"seconds": 0}
    assert left["optimizer"] == right["optimizer"]
    assert left["hooks"] | {"watchdog": "by the clock"} == right["hooks"] | {
        "watchdog": "by the clock"
    }


def check_five_and_five(workspace, here, layout, dtype, **changes):
    settings = {
        "model.dropout": 0.1,
        "train": {"train_iters": 10, "global_batch_size": {0: 4, 24: 8}},
        "scheduler.lr_warmup_iters": 3,
        "hooks.mixed_precision": {
            "dtype": dtype,
            "loss_scale_window": 3,
            "initial_loss_scale": 2**18,
        },
        "hooks.ema": {"decay": 0.9, "warmup": 6},
        "data.valid": workspace.text_of(3),
        "hooks.evaluation.every": 4,
        **changes,
    }
    unbroken = workspace.fit(settings, layout=layout, hooks=[Remembers(), Weights()])
    first = workspace.fit(settings, here, layout=layout, hooks=[Remembers(), Interrupt(at=5)])
    assert (first[0].result.state, first[0].result.step) == ("interrupted", 5)
    second = workspace.fit(settings, here, layout=layout, hooks=[Remembers(), Weights()])
    assert second[0].history == unbroken[0].history
    assert 5 <= second[0].result.progress.updates < 10
    assert same_weights(weights_at(5, second), weights_at(10, unbroken))
    assert_same_checkpoint(second[0].checkpoint(), unbroken[0].checkpoint())


@pytest.mark.engine
@pytest.mark.parametrize("layout", [ONE_RANK, PP2_DP2], ids=["one-rank", "pp2-dp2"])
@pytest.mark.parametrize("dtype", ["fp32", pytest.param("bf16", marks=pytest.mark.quick), "fp16"])
def test_ten_steps_equal_five_and_five_bit_for_bit(workspace, here, layout, dtype):
    check_five_and_five(workspace, here, layout, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_ten_steps_equal_five_and_five_on_cuda(workspace, here, dtype):
    check_five_and_five(workspace, here, ONE_RANK, dtype, device="cuda", deterministic=True)


@pytest.mark.engine
@pytest.mark.parametrize("family", ["llama", "gpt"])
def test_one_run_carried_through_five_layouts(workspace, here, family):
    settings = {
        "model": {"family": family, "tie_embeddings": family == "llama"},
        "train": {"train_iters": 15, "global_batch_size": 12},
        "data": {"train": workspace.text_of(50), "valid": workspace.text_of(3, "valid.txt")},
        "hooks": {
            "ema": {"decay": 0.8},
            "evaluation": {"every": 3},
            "checkpoint": {"every": 3, "keep": None},
        },
        "deterministic": True,
    }
    (unbroken,) = workspace.fit(settings, hooks=[EventRecorder()])
    samples = []
    for leg, layout in enumerate([DP2, (3, {}), TP2, PP2_VPP2, ONE_RANK], start=1):
        outcome = workspace.fit(
            settings, here, layout=layout, hooks=[EventRecorder(), Interrupt(at=3 * leg)]
        )[-1]
        samples += outcome.hooks[0].values("StepStart", "sample_ids")
        averages = [
            read_tensors(each.checkpoint(3 * leg), "states/ema/") for each in (outcome, unbroken)
        ]
        torch.testing.assert_close(*averages, rtol=0, atol=1e-4)
    assert samples == unbroken.hooks[0].values("StepStart", "sample_ids")
    assert outcome.column("step") == list(range(1, 16))
    for name in ("loss", "grad_norm", "lr", "val/loss", "val/ema/loss"):
        assert outcome.column(name) == pytest.approx(unbroken.column(name), rel=1e-4)


def test_resuming_mid_epoch_at_its_edge_and_again(workspace, here):
    settings = {
        "data.train": workspace.text_of(12),
        "train": {"train_iters": 8, "global_batch_size": 4},
    }

    def story(recorder):
        told = ("StepStart", "EpochStart", "EpochEnd")
        return [(name, fields) for name, fields in recorder.recorded if name in told]

    workspace.fit(settings, hooks=[unbroken := EventRecorder()])
    recorder = EventRecorder()
    for stop in (2, 3, 4, 6, 8):
        workspace.fit(settings, here, hooks=[recorder, Interrupt(at=stop)])
    assert story(recorder) == story(unbroken)
    assert recorder.values("TrainStart", "resumed") == [False, True, True, True, True]
    assert recorder.values("CheckpointLoaded", "step") == [2, 3, 4, 6]


def test_a_thinned_average_starts_at_the_same_step_after_a_resume(workspace, here):
    settings = {"hooks.ema": {"decay": 0.9, "every": 4, "start": 2}, "train.train_iters": 8}
    workspace.fit(settings, here, hooks=[Interrupt(at=3)])
    assert_same_checkpoint(*(workspace.fit(settings, each)[0].checkpoint() for each in (here, {})))


def test_checkpoints_out_of_reach_are_no_reason_to_start_again(workspace, here):
    workspace.fit(here, hooks=[Interrupt(at=2)])
    checkpoints = here["run_dir"] / "checkpoints"
    (checkpoints / "step_00000002").rename(checkpoints / "step_00000002.damaged")
    with pytest.raises(RecipeError, match="all that is left"):
        workspace.fit(here)
    shutil.rmtree(checkpoints)
    checkpoints.symlink_to(workspace.folder / "unmounted")
    with pytest.raises(RecipeError, match="a link that leads nowhere"):
        workspace.fit(here)


def test_the_loss_scale_goes_on_from_inside_its_window(workspace, here):
    scaling = {"dtype": "fp16", "initial_loss_scale": 256, "loss_scale_window": 4}
    settings = {"hooks.mixed_precision": scaling, "train.train_iters": 9, "model.num_layers": 1}
    workspace.fit(settings, here, hooks=[Interrupt(at=2)])
    (outcome,) = workspace.fit(settings, here)
    assert outcome.column("loss_scale") == [256] * 4 + [512] * 4 + [1024]


def test_changes_are_applied_and_announced(workspace, here, notices):
    (before,) = workspace.fit(here, {"hooks.ema": True}, hooks=[EventRecorder()])
    changes = {
        "train": {"train_iters": 6, "global_batch_size": 4},
        "optimizer.lr": 0.01,
        "scheduler.lr_decay_style": "constant",
        "hooks.mixed_precision.dtype": "bf16",
        "model.recompute_granularity": "full",
    }
    (after,) = workspace.fit(here, changes, hooks=[EventRecorder()])
    assert after.column("samples") == [8, 16, 24, 32, 36, 40]
    assert after.column("lr")[4:] == [0.01, 0.01]
    (longer,) = workspace.fit({"train.train_iters": 5}, hooks=[EventRecorder()])
    first, second = after.hooks[0].values("StepStart", "sample_ids")
    assert first + second == longer.hooks[0].values("StepStart", "sample_ids")[4]
    assert after.column("loss")[4] < after.column("loss")[0] - 0.1
    for change in (
        "optimizer.lr: 0.003 -> 0.01",
        "global_batch_size: 8 -> 4",
        "hook ema: removed",
        "hook mixed_precision: added",
    ):
        assert change in notices.text
    assert read_tensors(before.checkpoint(), "states/")
    assert not read_tensors(after.checkpoint(), "states/")


def test_a_changed_seed_model_or_data_is_refused_and_moved_data_is_not(workspace, here):
    (outcome,) = workspace.fit(here, hooks=[Interrupt(at=2)])
    files = {path: path.read_bytes() for path in here["run_dir"].rglob("*") if path.is_file()}
    for change, shown in [
        ({"seed": 1}, "seed: 1234 -> 1"),
        ({"model.num_layers": 2}, "model.num_layers: 4 -> 2"),
        ({"model.dropout": 0.1}, "model.dropout: 0.0 -> 0.1"),
        ({"data.train": workspace.text_of(99)}, "samples.txt (tokens 0 to 1585 of"),
        ({"data.split": [9, 1]}, "(tokens 0 to 18000 of"),
    ]:
        with pytest.raises(RecipeError, match=re.escape(shown)):
            workspace.fit(here, change)
    assert files == {path: path.read_bytes() for path in files}
    moved = {"run_dir": here["run_dir"].rename(workspace.folder / "moved")}
    moved["data.train"] = (workspace.folder / "train.txt").rename(workspace.folder / "moved.txt")
    (outcome,) = workspace.fit(moved)
    assert outcome.column("step") == [1, 2, 3, 4]


@pytest.mark.quick
@pytest.mark.parametrize("saves", [True, False])
def test_a_finished_run_says_so_and_stays_as_it_is(workspace, here, notices, saves):
    settings = here | {"hooks.checkpoint": saves}
    (first,) = workspace.fit(settings)
    lines = first.metrics
    (again,) = workspace.fit(settings, hooks=[recorder := EventRecorder()])
    assert "has finished, at step 4" in notices.text
    assert recorder.names("TrainStart", "StepStart") == []
    assert (again.result.state, again.result.progress.updates) == ("finished", 4)
    assert (again.metrics, again.result.metrics) == (lines, first.result.metrics)
    if not saves:
        with pytest.raises(InputError, match="no checkpoint to go on from"):
            workspace.fit(settings, {"train.train_iters": 9})


class Crashes(Hook):
    at: int

    def on_step_start(self, event):
        assert event.step != self.at


@pytest.mark.parametrize(("every", "repeated"), [(3, [4, 5]), (None, [1, 2, 3, 4, 5])])
def test_after_a_crash_the_metrics_read_as_one_run(workspace, here, every, repeated):
    settings = {"train.train_iters": 8, "hooks.checkpoint.every": every}
    with pytest.raises(HookError):
        workspace.fit(settings, here, hooks=[Crashes(at=6)])
    with (here["run_dir"] / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "lo')
    (outcome,) = workspace.fit(settings, here)
    assert outcome.history == workspace.fit(settings)[0].history
    *whole, torn = (here["run_dir"] / "metrics.discarded.jsonl").read_text().splitlines()
    assert ([json.loads(line)["step"] for line in whole], torn) == (repeated, '{"step": 6, "lo')


def test_requests_made_on_resuming_join_the_step_that_was_saved(workspace, here):
    class OnResuming(Hook):
        def on_checkpoint_loaded(self, event):
            event.run.request_eval()
            event.run.request_save(tag="branch point")

    settings = here | {
        "data.valid": workspace.text_of(2),
        "hooks.checkpoint": {"every": 1, "keep": 1},
    }
    workspace.fit(settings, hooks=[Interrupt(at=2)])
    (outcome,) = workspace.fit(settings, hooks=[OnResuming()])
    assert outcome.column("step") == [1, 2, 3, 4]
    assert {"loss", "val/loss"} <= outcome.metrics[1].keys()
    assert saved_steps(here["run_dir"]) == "2 4"


DAMAGES = {
    "a flipped byte that only rank 1 reads": lambda path: flip_a_byte(path / "rank_00001.bin"),
    "a short file": lambda path: (path / "rank_00000.bin").write_bytes(b"x"),
    "a missing file": lambda path: (path / "rank_00001.bin").unlink(),
    "a flipped byte in the index": lambda path: flip_a_byte(path / "index.json"),
    "a flipped byte in the manifest": lambda path: flip_a_byte(path / "manifest.json"),
    "a file that cannot be read": lambda path: [
        (file := path / "rank_00001.bin").unlink(),
        file.mkdir(),
    ],
    "no manifest": lambda path: (path / "manifest.json").unlink(),
}


@pytest.fixture(scope="module")
def saved_run(shared_workspace):
    settings = {"hooks": {"checkpoint": {"every": 2}, "ema": {"decay": 0.5}}}
    return settings, shared_workspace.fit(settings, layout=DP2)[0]


@pytest.mark.parametrize("damage", DAMAGES)
def test_all_ranks_fall_back_from_a_damaged_checkpoint(workspace, here, saved_run, damage):
    settings, unbroken = saved_run
    folder = shutil.copytree(unbroken.result.directory, here["run_dir"])
    DAMAGES[damage](folder / "checkpoints/step_00000004")
    outcomes = workspace.fit(settings, here, layout=DP2, hooks=[EventRecorder()])
    assert [outcome.hooks[0].values("CheckpointLoaded", "step") for outcome in outcomes] == [
        [2],
        [2],
    ]
    assert outcomes[0].history == unbroken.history
    assert same_weights(read_tensors(outcomes[0].checkpoint()), read_tensors(unbroken.checkpoint()))
    assert saved_steps(folder) == "2 4 4.damaged"


def test_falling_back_warns_and_without_a_good_checkpoint_nothing_starts(
    workspace, here, saved_run, notices
):
    settings, unbroken = saved_run
    folder = shutil.copytree(unbroken.result.directory, here["run_dir"])
    flip_a_byte(folder / "checkpoints/step_00000004/rank_00000.bin")
    workspace.fit(settings, here)
    assert re.search(r"WARNING.*step_00000004 is damaged: .* fails its checksum", notices.text)
    flip_a_byte(folder / "checkpoints/step_00000004/rank_00000.bin")
    (folder / "checkpoints/step_00000002/manifest.json").unlink()
    with pytest.raises(
        InputError, match=r"(?s)no checkpoint in .* can be loaded.*2: manifest.json is missing"
    ):
        workspace.fit(settings, here)
    assert saved_steps(folder) == "2 4 4.damaged"
    assert read_status(folder)["state"] == "finished"


def test_loading_unpickles_nothing(workspace, here, monkeypatch):
    workspace.fit(here, hooks=[Remembers(), Interrupt(at=2)])
    for module, name in [
        (pickle, "load"),
        (pickle, "loads"),
        (pickle, "Unpickler"),
        (torch, "load"),
    ]:
        monkeypatch.delattr(module, name)
    (outcome,) = workspace.fit(here, {"hooks.checkpoint": False}, hooks=[Remembers()])
    assert list(outcome.hooks[0]._state["by_step"]) == [1, 2, 3, 4]
    assert {path.suffix for path in outcome.checkpoint(2).iterdir()} == {".json", ".bin"}


def test_a_second_job_in_the_folder_is_refused(workspace, here):
    class StartsAnotherJob(Probe):
        def on_step_end(self, event):
            if event.step == 2:
                with pytest.raises(InputError, match=r"is in use by process \d+ on ") as caught:
                    workspace.fit(here, layout=DP2)
                self._seen.append((caught.value, read_status(event.run.directory)["state"]))

    (outcome,) = workspace.fit(here, hooks=[StartsAnotherJob()])
    assert outcome.seen[0][1] == "running"
    assert outcome.column("step") == [1, 2, 3, 4]


class Normalised(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, hidden):
        self.calls += 1
        return self.inner(hidden)


class Adapts(Hook):
    frozen: str | None = None

    def on_model_built(self, event):
        event.patch("decoder.final_layernorm", Normalised)
        if self.frozen:
            event.freeze(self.frozen)


def test_frozen_weights_patches_and_buffers_resume_and_a_thawed_weight_starts_afresh(
    workspace, here
):
    class AdamSteps(Probe):
        def on_last_step(self, event):
            self._seen = {name: int(s["step"]) for name, s in adam_states(event.run).items()}

    settings = {"train.train_iters": 6, "hooks.ema.decay": 0.5}
    (unbroken,) = workspace.fit(settings, hooks=[Adapts(frozen="embedding.*"), Interrupt(at=4)])
    workspace.fit(settings, here, layout=TP2, hooks=[Adapts(frozen="embedding.*"), Interrupt(at=2)])
    with pytest.raises(InputError, match=r"final_layernorm\.calls is in no part of this run"):
        workspace.fit(settings, here)
    (resumed,) = workspace.fit(
        settings, here, hooks=[Adapts(frozen="embedding.*"), Interrupt(at=4)]
    )
    stored = read_tensors(resumed.checkpoint())
    torch.testing.assert_close(stored, read_tensors(unbroken.checkpoint()), rtol=0, atol=1e-4)
    assert stored["weights/decoder.final_layernorm.calls"] == 16
    assert [key for key in stored if "embedding" in key] == [
        "weights/embedding.word_embeddings.weight"
    ]
    workspace.fit(settings, here, hooks=[Adapts(), Interrupt(at=5)])
    (thawed,) = workspace.fit(settings, here, hooks=[Adapts(), AdamSteps()])
    assert thawed.seen.pop("embedding.word_embeddings.weight") == 2
    assert set(thawed.seen.values()) == {6}


@pytest.mark.engine
@pytest.mark.parametrize("layout", [ONE_RANK, PP2_DP2])
def test_weights_loaded_into_bf16_survive_a_step_at_rate_zero(workspace, saved_run, layout):
    source = saved_run[1]
    branch = {
        "init_from": source.result.directory,
        "hooks.mixed_precision.dtype": "bf16",
        "seed": 9,
    }
    outcomes = workspace.fit(
        branch, {"optimizer.lr": 0, "train.train_iters": 1}, layout=layout, hooks=[Weights()]
    )
    loaded = read_tensors(source.checkpoint(), "weights/")
    assert same_weights(
        weights_at(1, outcomes), {k: v.bfloat16().float() for k, v in loaded.items()}
    )
    assert same_weights(read_tensors(outcomes[0].checkpoint(), "weights/"), loaded)
    assert outcomes[0].column("samples") == [8]


def test_a_branch_may_patch_the_model_and_resumes_without_its_source(workspace, here, saved_run):
    source = shutil.copytree(saved_run[1].checkpoint(2), workspace.folder / "source")
    branch = here | {"init_from": source, "model.seq_length": 8}
    first = workspace.fit(branch, hooks=[Adapts(), Weights(), Interrupt(at=1)])
    expected = read_tensors(source, "weights/")["decoder.final_layernorm.weight"]
    assert torch.equal(weights_at(0, first)["decoder.final_layernorm.inner.weight"], expected)
    shutil.rmtree(source)
    assert workspace.fit(branch, hooks=[Adapts()])[0].result.state == "finished"
    with pytest.raises(InputError, match="for which this model has no place"):
        workspace.fit({"init_from": here["run_dir"]})
    again = workspace.fit({"init_from": here["run_dir"]}, hooks=[Adapts(), Weights()])
    stored = read_tensors(first[0].checkpoint(4), "weights/")
    assert all(torch.equal(stored[name], value) for name, value in weights_at(0, again).items())


def test_a_bad_source_is_refused_before_anything_is_written(workspace, saved_run):
    damaged = shutil.copytree(saved_run[1].checkpoint(), workspace.folder / "damaged")
    (damaged / "rank_00001.bin").unlink()
    for settings, message in [
        ({"init_from": "nowhere"}, "init_from: .*nowhere does not exist"),
        ({"init_from": damaged, "model.num_attention_heads": 2}, "num_attention_heads: 4 -> 2"),
        ({"init_from": damaged}, "is damaged: rank_00001.bin is missing"),
    ]:
        recipe = workspace.recipe(settings)
        with pytest.raises(InputError, match=message):
            Trainer(recipe).fit()
        assert not recipe.run_dir.exists()
