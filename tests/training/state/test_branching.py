"""`branch_from` continues a trunk in a new run, and leaves the trunk as it is."""

import json
import shutil
from pathlib import Path

import pytest
from support import (
    DP2,
    Probe,
    fit,
    flip_a_byte,
    prose,
    read_tensors,
    same_weights,
    saved_steps,
)
from typer.testing import CliRunner

from megatron_bridge import Hook, Recipe
from megatron_bridge.checkpoint.manifest import read_manifest
from megatron_bridge.checkpoint.run_folder import read_parent
from megatron_bridge.cli import app
from megatron_bridge.core.bus import HookError
from megatron_bridge.errors import InputError
from megatron_bridge.hooks import Tracker
from megatron_bridge.storage.locations import locate
from megatron_bridge.testing import Interrupt

FIXTURES = Path(__file__).parents[2] / "fixtures"
TRUNK = {
    "model.num_layers": 1,
    "data.split": [98, 2],
    "train.train_iters": 6,
    "scheduler": {"lr_decay_style": "constant", "lr_warmup_iters": 1},
    "hooks.checkpoint": {"every": 2, "keep": None},
    "hooks.evaluation": {"every": 3, "samples": 4},
    "hooks.ema": {"decay": 0.5},
}


@pytest.fixture(scope="module")
def trunk(shared_workspace):
    return shared_workspace.reference(TRUNK)


@pytest.fixture
def branch(workspace, trunk):
    """Trains a branch from the trunk's step 2, in a folder that a second call resumes."""

    def branch(*changes, **options):
        place = {"run_dir": workspace.folder / "branch", "branch_from": trunk.checkpoint(2)}
        return workspace.fit(TRUNK, place, *changes, **options)[0]

    return branch


def files_in(folder):
    paths = [folder, *folder.rglob("*")]
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


def assert_ends_alike(branch, other):
    assert branch.history
    assert branch.history == other.history[-len(branch.history) :]
    assert same_weights(read_tensors(branch.checkpoint()), read_tensors(other.checkpoint()))


class RollsBack(Hook):
    at: int

    def on_step_end(self, event):
        if event.step == self.at and all(each.from_step != self.at for each in event.run.rollbacks):
            event.run.request_rollback("a test", skip_data=True)


class Crashes(Hook):
    at: int

    def on_step_start(self, event):
        assert event.step != self.at


def test_an_unchanged_branch_equals_its_trunk_and_leaves_it_alone(branch, trunk, notices):
    before = files_in(trunk.result.directory)
    outcome = branch({"hooks.export": {}})
    assert outcome.column("step") == [3, 4, 5, 6]
    assert_ends_alike(outcome, trunk)
    assert files_in(trunk.result.directory) == before
    assert saved_steps(outcome.result.directory) == "2 4 6"
    assert f"Branching from {trunk.checkpoint(2)}" in notices.text
    parent = read_parent(outcome.result.directory)
    assert (parent.run, parent.step) == (str(trunk.result.directory), 2)
    assert read_manifest(outcome.checkpoint()).parent == parent


def test_a_branch_on_two_ranks_follows_its_trunk(branch, trunk):
    outcome = branch(layout=DP2)
    for line, expected in zip(outcome.history, trunk.history[2:], strict=True):
        assert line == pytest.approx(expected, rel=1e-4)


def test_a_branch_keeps_the_reference_of_dpo(workspace):
    dpo = {"model.num_layers": 1, "model.seq_length": 256, "data.train": "builtin:preferences"}
    dpo |= {"loss.terms": {"dpo": {}, "cross_entropy": False}, "hooks.checkpoint.every": 1}
    dpo |= {"train.train_iters": 2, "train.global_batch_size": 2}
    (tuned,) = workspace.fit(dpo)
    assert_ends_alike(workspace.fit(dpo, {"branch_from": tuned.checkpoint(1)})[0], tuned)


@pytest.mark.slow
def test_a_trunk_and_its_branch_in_an_object_store(workspace, branch, trunk, bucket):
    workspace.fit(TRUNK, {"remote_dir": f"{bucket}/trunk"}, hooks=[Interrupt(at=4)])
    changes = {"branch_from": f"{bucket}/trunk", "remote_dir": f"{bucket}/trunk"}
    with pytest.raises(InputError, match="Give the branch another remote_dir"):
        branch(changes)
    assert branch(changes, {"remote_dir": f"{bucket}/branch"}).history == trunk.history[4:]
    parent = read_parent(locate(f"{bucket}/branch"))
    assert parent.checkpoint == f"{bucket}/trunk/checkpoints/step_00000004"


def test_a_cooldown_equals_an_unbroken_run_with_its_schedule(workspace, branch, trunk):
    cooldown = {"train.train_iters": 5, "scheduler.lr_decay_style": "WSD"}
    cooldown |= {"scheduler.lr_wsd_decay_iters": 3}
    outcome = branch(cooldown)
    assert outcome.column("lr") == pytest.approx([3e-3, 2e-3, 1e-3])
    assert_ends_alike(outcome, workspace.fit(TRUNK, cooldown)[0])


def test_a_branch_skips_what_its_trunk_had_skipped_at_that_checkpoint(workspace, trunk):
    longer = TRUNK | {"train.train_iters": 8}
    (rolled,) = workspace.fit(longer, hooks=[RollsBack(at=5)])
    assert rolled.history[4] != trunk.history[4]
    for step in (4, 6):
        assert_ends_alike(
            workspace.fit(longer, {"branch_from": rolled.checkpoint(step)})[0], rolled
        )
    early = {"branch_from": rolled.checkpoint(2)}
    assert_ends_alike(workspace.fit(TRUNK, early)[0], trunk)


def test_a_branch_can_roll_back_to_its_start(workspace, branch):
    assert_ends_alike(
        branch(hooks=[RollsBack(at=3)]), workspace.fit(TRUNK, hooks=[RollsBack(at=3)])[0]
    )


def test_what_the_trunk_left_waiting_reaches_a_branch_and_its_resume(workspace):
    class Late(Hook):
        def on_metrics_ready(self, event):
            if event.step == 2:
                event.run.request_lr_scale(0.5)
                event.run.log("late", 7)

    (trunk,) = workspace.fit(TRUNK, hooks=[Late()])
    assert (trunk.history[2]["late"], trunk.history[-1]["lr"]) == (7, 1.5e-3)
    place = {"run_dir": workspace.folder / "branch", "branch_from": trunk.checkpoint(2)}
    with pytest.raises(HookError):
        workspace.fit(TRUNK, place, hooks=[Late(), Crashes(at=3)])
    assert saved_steps(place["run_dir"]) == "2"
    assert_ends_alike(workspace.fit(TRUNK, place, hooks=[Late()])[0], trunk)


def test_a_changed_branch_resumes_exactly_without_its_trunk(workspace, trunk, notices):
    copy = shutil.copytree(trunk.checkpoint(2), workspace.folder / "copy")
    sources = ["train.txt", workspace.write("new.txt", prose(30_000)[20_000:])]
    changes = TRUNK | {"branch_from": copy, "optimizer.name": "muon"}
    changes |= {"data.train": [workspace.folder / each for each in sources]}
    changes |= {"model.seq_length": 32, "model.rotary_base": 50_000, "hooks.ema.decay": 0.7}
    (unbroken,) = workspace.fit(changes)
    for said in ("model.seq_length: 16 -> 32", "source new: new", "-> muon, which starts with"):
        assert said in notices.text
    changes |= {"run_dir": workspace.folder / "broken"}
    with pytest.raises(HookError):
        workspace.fit(changes, hooks=[Crashes(at=3)])
    shutil.rmtree(copy)
    workspace.fit(changes, hooks=[Interrupt(at=5)])
    (resumed,) = workspace.fit(changes)
    assert len(resumed.history) == 4
    assert_ends_alike(resumed, unbroken)
    assert read_parent(changes["run_dir"]).checkpoint == str(copy)


def test_a_branch_without_a_checkpoint_starts_again(branch, trunk):
    rarely = {"hooks.checkpoint.every": None}
    with pytest.raises(HookError):
        branch(rarely, hooks=[Crashes(at=6)])
    outcome = branch(rarely, {"branch_from": trunk.checkpoint(4)})
    assert outcome.history == trunk.history[4:]
    assert read_parent(outcome.result.directory).step == 4


def test_a_new_optimizer_class_starts_fresh_and_the_other_keeps_its_state(branch, trunk):
    groups = [{"match": "*.linear_fc2.weight", "name": "torch.optim:Adam"}]
    outcome = branch({"optimizer.groups": groups, "train.train_iters": 3})
    kept, before = (read_tensors(each.checkpoint(2), "optimizer") for each in (outcome, trunk))
    assert same_weights(kept, {k: v for k, v in before.items() if "linear_fc2" not in k})
    states = read_tensors(outcome.checkpoint(3), "optimizer_state/")
    assert [float(each) for each in states.values() if each.ndim == 0] == [1.0]


@pytest.mark.parametrize("warmup", [{"lr_warmup_fraction": 0.125}, {"lr_warmup_samples": 16}])
def test_tokens_and_their_schedule_go_on_across_lengths(workspace, warmup):
    """Each stage has 128 tokens a step, so its rates must be those of the trunk."""
    run = {"model.num_layers": 1, "scheduler": warmup, "hooks.checkpoint.every": 3}
    run |= {
        "train.train_iters": None,
        "train.train_tokens": 16 * 128,
        "hooks.checkpoint.keep": None,
    }
    (first,) = workspace.fit(run)
    parent = first
    for step, length in ((3, 32), (6, 64), (9, 64)):
        changes = {"branch_from": parent.checkpoint(step), "run_dir": workspace.folder / str(step)}
        changes |= {"model.seq_length": length, "train.global_batch_size": 128 // length}
        workspace.fit(run, changes, hooks=[Interrupt(at=step + 1)])
        (parent,) = workspace.fit(run, changes)
        assert parent.column("tokens") == first.column("tokens")[step:]
        assert parent.column("lr") == first.column("lr")[step:]


def test_a_branch_has_a_tracked_run_of_its_own(workspace):
    class Notes(Tracker, Probe):
        def open(self, run):
            self._seen.append(run.id)

        def write(self, points):
            self._seen.extend(point.step for point in points)

    (trunk,) = workspace.fit(TRUNK, hooks=[Interrupt(at=2), Notes()])
    place = {"run_dir": workspace.folder / "branch", "branch_from": trunk.result.directory}
    (first,) = workspace.fit(TRUNK, place, hooks=[Interrupt(at=3), Notes()])
    (place["run_dir"] / "tracking_id").unlink()
    (second,) = workspace.fit(TRUNK, place, hooks=[Notes()])
    assert first.seen[0] != trunk.seen[0]
    assert second.seen == [first.seen[0], 4, 5, 6]


def test_early_stopping_forgets_the_best_of_other_validation_data(workspace):
    run = TRUNK | {"hooks.evaluation.every": 1, "train.train_iters": 2}
    run |= {"hooks.early_stopping": {"patience": 2, "min_delta": 100}}
    run |= {"branch_from": workspace.fit(run)[0].checkpoint(), "train.train_iters": 9}
    assert workspace.fit(run)[0].result.step == 3
    assert workspace.fit(run, {"model.seq_length": 8})[0].result.step == 5


def test_a_branch_may_inherit_its_trunks_init_from(workspace, trunk):
    start = shutil.copytree(trunk.checkpoint(2), workspace.folder / "start")
    (tuned,) = workspace.fit(TRUNK, {"init_from": start})
    shutil.rmtree(start)
    changes = {"init_from": start, "branch_from": tuned.checkpoint(4)}
    assert_ends_alike(workspace.fit(TRUNK, changes)[0], tuned)


def test_what_a_branch_refuses(workspace, branch, trunk):
    damaged = shutil.copytree(trunk.checkpoint(2), workspace.folder / "damaged")
    flip_a_byte(damaged / "rank_00000.bin")
    folder = trunk.result.directory
    epochs = {"train.train_iters": None, "train.train_epochs": 1, "model.seq_length": 32}
    for changes, message in [
        ({"seed": 1}, "keeps the seed.*seed: 1234 -> 1"),
        ({"model.num_layers": 2}, "num_layers: 1 -> 2"),
        ({"data.tokenizer": "esm2"}, "data.tokenizer: bytes -> esm2"),
        ({"init_from": trunk.checkpoint(4)}, "init_from and branch_from"),
        ({"run_dir": folder}, "this run's own folder"),
        ({"run_dir": folder, "branch_from": folder}, "this run's own folder"),
        ({"run_dir": folder, "branch_from": damaged}, "holds a run that is not a branch"),
        ({"branch_from": folder}, "train.train_iters: the branch has nothing left to train"),
        ({"branch_from": workspace.folder / "nowhere"}, "branch_from: .*nowhere does not exist"),
        ({"branch_from": damaged}, "branch_from: .*damaged is damaged"),
        (epochs, "train_epochs: an epoch of this branch has another size"),
        ({"hooks.lora": {}}, "Keep the hooks that patch the model"),
    ]:
        with pytest.raises(InputError, match=message):
            branch(changes)
        assert not (workspace.folder / "branch").exists()


def test_check_describes_a_branch(workspace, trunk):
    changes = {"branch_from": trunk.checkpoint(2), "model.seq_length": 32}
    changes |= {"train.train_iters": None, "train.train_tokens": 1024, "data.split": [9, 1]}
    file = workspace.write("branch.yaml", workspace.recipe(TRUNK, changes).to_yaml())
    said = CliRunner().invoke(app, ["check", str(file)], catch_exceptions=False).stdout
    assert "5 steps, 40 samples, 1,024 tokens" in said
    assert f"would branch from {trunk.checkpoint(2)}, at step 2" in said
    assert "model.seq_length: 16 -> 32" in said
    assert "source train: goes on after" in said
    assert "data.valid: other samples" in said


def test_the_data_command_follows_a_branch_once_it_has_begun(workspace, trunk):
    def samples(recipe):
        file = workspace.write("asked.yaml", recipe.to_yaml())
        return CliRunner().invoke(app, ["data", str(file), "--step", "5", "--json"])

    recipe = workspace.recipe(TRUNK, {"branch_from": trunk.checkpoint(2)})
    assert "Start it, and ask again" in samples(recipe).stderr
    fit(recipe, [Interrupt(at=3)])
    of_trunk = samples(workspace.recipe(TRUNK, {"run_dir": trunk.result.directory}))
    assert of_trunk.exit_code == 0
    assert samples(recipe).stdout == of_trunk.stdout


@pytest.mark.engine
def test_a_branch_of_a_released_run(tmp_path):
    stored = FIXTURES / "format-1"
    place = {"run_dir": tmp_path / "run", "branch_from": stored / "megatron-core-0.16.1"}
    (outcome,) = fit(Recipe.load(stored / "recipe.yaml", place))
    expected = map(json.loads, (stored / "expected.jsonl").read_text().splitlines())
    for line, wanted in zip(outcome.metrics, list(expected)[-3:], strict=True):
        assert {name: line[name] for name in wanted} == pytest.approx(wanted, rel=1e-4)


def test_a_branch_keeps_the_record_rules_of_a_released_run(tmp_path):
    stored = FIXTURES / "format-1-records"
    place = {"run_dir": tmp_path / "run", "branch_from": stored / "run"}
    recipe = Recipe.load(stored / "recipe.yaml", place)
    fit(recipe, [Interrupt(at=3)])
    (outcome,) = fit(recipe)
    expected = json.loads((stored / "expected.json").read_text())
    assert outcome.column("loss") == pytest.approx(expected["loss"][2:], rel=1e-5)
