"""Each example does what it says, by a plain formula, and uses only the public API."""

import ast
import importlib
import inspect
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import Probe, fit, read_tensors

from megatron_bridge import Hook, Recipe
from megatron_bridge.testing import assert_verified

EXAMPLES = Path(__file__).parents[2] / "examples"
PUBLIC = [
    "megatron_bridge",
    "megatron_bridge.families",
    *(f"megatron_bridge.{name}" for name in ("events", "hooks", "losses", "optimizers", "testing")),
]
SMALL = {
    "device": "cpu",
    "model": {"num_layers": 2, "hidden_size": 32, "ffn_hidden_size": 48, "seq_length": 32},
    "train": {"train_iters": 8, "global_batch_size": 4, "micro_batch_size": 4},
    "scheduler": {"lr_warmup_fraction": 0},
    "hooks": {"console": False, "evaluation": {"every": 2, "samples": 8}},
}


@pytest.fixture
def small(workspace):
    """An example's own recipe, on a smaller model and text."""

    def load(example, changes=None):
        here = {"run_dir": workspace.folder / "run", "data.train": workspace.folder / "train.txt"}
        return Recipe.load(EXAMPLES / example / "recipe.yaml", SMALL | here | (changes or {}))

    return load


@pytest.fixture(scope="module")
def installed_fork(tmp_path_factory):
    """A folder that pip has installed a copy of the fork into."""
    source, target = tmp_path_factory.mktemp("fork") / "source", tmp_path_factory.mktemp("site")
    shutil.copytree(EXAMPLES / "research_fork", source, ignore=shutil.ignore_patterns("runs"))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", *offline]
    subprocess.run([*pip, "--target", target, source], check=True)
    return target


class WholeWeights(Probe):
    def on_train_start(self, event):
        parameters, shapes = event.run.parameters(), event.run.parameter_shapes
        # Without the rows that pad the vocabulary.
        self._seen.append({k: v.detach()[: shapes[k][0]].clone() for k, v in parameters.items()})

    on_step_end = on_train_start


@pytest.mark.parametrize("file", sorted(EXAMPLES.rglob("*.py")), ids=lambda file: file.name)
def test_only_public_names_are_used(file):
    for node in ast.walk(ast.parse(file.read_text())):
        match node:
            case ast.Import(names):
                assert not any(each.name.startswith("megatron") for each in names)
            case ast.ImportFrom(str(module), names) if module.startswith("megatron"):
                assert module in PUBLIC
                assert {each.name for each in names} <= set(importlib.import_module(module).__all__)
            case ast.Attribute(ast.Name("events"), name):
                assert name in importlib.import_module("megatron_bridge.events").__all__
            case ast.Attribute(owner, name) if ast.unparse(owner) != "self":
                assert name != "engine"
                assert name == "__init__" or not name.startswith("_")


def test_the_index_lists_every_example():
    index = (EXAMPLES / "README.md").read_text()
    folders = [recipe.parent.name for recipe in EXAMPLES.glob("*/recipe.yaml")]
    assert len(folders) >= 7
    assert [name for name in folders if f"| [{name}](" not in index] == []


def test_the_focal_term(small):
    class FromLogits(Probe):
        def on_loss_computed(self, event):
            p = event.logits().softmax(-1).gather(-1, event.batch.labels[..., None])
            self._seen.append((-((1 - p) ** 2) * p.log()).mean().item())

    (run,) = fit(small("loss_term"), hooks=[FromLogits()])
    assert run.column("loss/focal") == pytest.approx(run.seen, rel=1e-5)
    last = run.metrics[-1]
    weight = 0.5 * 7 / 100
    assert last["loss"] == pytest.approx(last["loss/cross_entropy"] + weight * run.seen[-1])


def test_sources_are_reweighted_by_their_losses(small, workspace):
    class Counts(Probe):
        def on_step_end(self, event):
            self._seen.append(event.run.sources()[0].samples)

    easy = {"path": workspace.write("easy.txt", "a" * 9000), "weight": 1}
    train = [easy, {"path": workspace.folder / "train.txt", "name": "hard", "weight": 1}]
    changes = {"data.train": train, "train.global_batch_size": 32, "train.train_iters": 6}
    changes |= {"hooks.evaluation.every": 3, "hooks.reweight.temperature": 0.5}
    (run,) = fit(small("reweight_sources", changes), hooks=[Counts()])
    losses = torch.tensor([run.metrics[2][f"val/source/{name}/loss"] for name in ("easy", "hard")])
    share = (0.8 * (losses / 0.5).softmax(0) + 0.2 / 2)[0].item()
    assert share < 0.45
    assert run.metrics[3]["source/easy/weight"] == pytest.approx(share, abs=0.005)
    assert run.seen[2] == 48
    assert run.seen[5] - 48 == pytest.approx(96 * share, abs=2)


def test_reweighting_forgets_none_of_many_sources(small, workspace):
    train = [{"path": workspace.write(f"{n}.txt", f"{n} " * 40), "weight": 1} for n in range(210)]
    changes = {"data.train": train, "data.split": [1, 1], "train.train_iters": 2}
    changes |= {"hooks.evaluation": {"every": 1, "samples": 2000}}
    (run,) = fit(small("reweight_sources", changes))
    weights = [run.metrics[1][f"source/{n}/weight"] for n in range(210)]
    assert min(weights) > 0.2 / 210
    assert sum(weights) == pytest.approx(1, abs=0.02)


def test_simpo(small):
    class FromLogits(Probe):
        def on_loss_computed(self, event):
            batch = event.batch
            log_p = event.logits().log_softmax(-1).gather(-1, batch.labels[..., None])[..., 0]
            rewards = 2 * (log_p * batch.loss_mask).sum(1) / batch.loss_mask.sum(1)
            margins = rewards[0::2] - rewards[1::2] - 0.5
            self._seen.append(-margins.sigmoid().log().mean().item())

    changes = {"data.train": "builtin:preferences", "model.seq_length": 128}
    (run,) = fit(small("pair_loss", changes), hooks=[FromLogits()])
    assert run.column("loss") == pytest.approx(run.seen, rel=1e-5)
    assert not read_tensors(run.checkpoint(), "states/")


def test_the_penalty_on_outliers(small):
    class Measures(Hook):
        modules = "decoder.layers.1"

        def on_module_output(self, event):
            scores = torch.nn.functional.layer_norm(event.output, [32], eps=0)
            event.run.log("kurtosis", scores.pow(4).mean())

    (run,) = fit(small("middle_layer_loss", {"hooks.outliers.weight": 1}), hooks=[Measures()])
    first, *_, last = run.column("loss/kurtosis")
    assert run.column("loss/kurtosis") == pytest.approx(run.column("kurtosis"), rel=1e-5)
    assert last < 0.7 * first


def test_the_power_average(small):
    (run,) = fit(small("ema_subclass", {"hooks.ema.power": 2}), hooks=[WholeWeights()])
    averages = read_tensors(run.checkpoint(), "states/ema/")
    assert averages.keys() == run.seen[0].keys()
    for name, average in averages.items():
        weighted = sum((t**3 - (t - 1) ** 3) / 8**3 * run.seen[t][name] for t in range(1, 9))
        torch.testing.assert_close(average, weighted)


def test_the_guard_sees_a_spike_that_the_global_norm_hides(small):
    class Spike(Probe):
        name: str = "decoder.layers.1.pre_mlp_layernorm.weight"

        def on_loss_computed(self, event):
            (gain,) = event.run.parameters(self.name).values()
            if event.step == 6:
                event.add_loss("spike", gain.mean().expand_as(event.token_losses))

        def on_update_skipped(self, event):
            self._seen.append((event.step, event.reason))

    (run,) = fit(small("gradient_guard", {"hooks.layer_guard.factor": 8}), hooks=[Spike()])
    ((step, reason),) = run.seen
    assert step == 6
    assert Spike().name in reason
    assert run.column("spiking_parameters") == [0, 0, 0, 0, 0, 1, 0, 0]
    assert run.column("grad_norm")[5] < 1.5 * run.column("grad_norm")[4]


def test_the_interpolated_weights(small):
    (run,) = fit(small("parameter_state"), hooks=[WholeWeights()])
    start, live = run.seen[0], run.seen[-1]
    between = read_tensors(run.checkpoint(), "states/between/")
    for name in start:
        torch.testing.assert_close(between[name], 0.2 * start[name] + 0.8 * live[name])
    moves = [(live[name] - start[name]).abs().max().item() for name in start]
    assert run.metrics[-1]["val/largest_move"] == pytest.approx(max(moves))


def test_a_share_of_nothing_evaluates_the_starting_weights(small):
    changes = {"hooks.interpolation.share": 0, "hooks.evaluation.at_start": True}
    (run,) = fit(small("parameter_state", changes))
    first, *later = run.column("val/loss")
    assert run.column("val/between/loss") == pytest.approx([first] * 5)
    assert later[-1] < first - 0.1


def test_each_plateau_is_saved(small):
    changes = {"hooks.evaluation.every": 1, "hooks.find_plateau.min_gain": 0.026}

    class Tags(Probe):
        def on_loop_end(self, event):
            self._seen += [each.step for each in event.run.checkpoints if "plateau" in each.tags]

    (run,) = fit(small("custom_event", changes), hooks=[Tags()])
    losses = run.column("val/loss")
    flat = [t + 1 for t in range(1, 8) if losses[t] > 0.974 * min(losses[:t])]
    assert 0 < len(flat) < 7, losses
    assert run.seen == flat


def test_lion_moves_each_weight_by_the_rate(small):
    changes = {"optimizer.weight_decay": 0, "train.train_iters": 1}
    (run,) = fit(small("own_optimizer", changes), hooks=[WholeWeights()])
    before, after = run.seen
    for name in before:
        moves = (after[name] - before[name]).abs()
        torch.testing.assert_close(moves, torch.full_like(moves, 5e-4), rtol=1e-3, atol=0)


def test_clipping_by_parameter(small):
    class Norms(Probe):
        def on_gradients_ready(self, event):
            self._seen.append(event.norms())

    changes = {"hooks.clip_by_parameter.limit": 0.05}
    hooks = [Norms(before="clip_by_parameter"), Norms()]
    (run,) = fit(small("clip_by_parameter", changes), hooks=hooks)
    assert all(0 < count < len(run.seen[0]) for count in run.column("clipped_parameters"))
    for before, after in zip(run.hooks[0].seen, run.seen, strict=True):
        assert after == pytest.approx({k: min(norm, 0.05) for k, norm in before.items()}, rel=1e-5)


def test_under_mup_activations_do_not_grow_with_the_width(small, workspace):
    """The paper's coordinate check: the residual stream's size after a few steps."""

    class Size(Probe):
        modules = "decoder.layers.1"

        def on_module_output(self, event):
            self._seen.append(event.output.std().item())

    def growth(mup):
        sizes = []
        for width in 64, 256:
            model = {"hidden_size": width, "ffn_hidden_size": 2 * width, "num_query_groups": None}
            changes = {f"model.{key}": value for key, value in model.items()}
            changes |= {"model.num_attention_heads": width // 16, "train.train_iters": 4}
            changes |= {"run_dir": workspace.folder / f"{mup}{width}", "hooks.evaluation": False}
            recipe = small("mup", changes | ({} if mup else {"hooks.mup": False}))
            sizes.append(fit(recipe, hooks=[Size()])[0].seen[-1])
        return sizes[1] / sizes[0]

    assert 0.7 < growth(mup=True) < 1.4 < 5 < growth(mup=False)


@pytest.mark.slow
def test_the_installed_fork_gives_its_hook_a_name(small, installed_fork, monkeypatch):
    def is_left_out(context):
        digest = 0
        for token in [0] * (13 - len(context)) + context[-13:]:
            digest = (digest + token + 1) * 48271 % (2**31 - 1)
        return digest % 4 == 0

    class Kept(Hook):
        def on_loss_ready(self, event):
            rows = zip(event.batch.tokens.tolist(), event.token_losses.tolist(), strict=True)
            for tokens, losses in rows:
                for place, loss in enumerate(losses):
                    if not is_left_out(tokens[: place + 1]):
                        event.run.log("kept_loss", loss)
                        event.run.log("kept", 1, reduce="sum")

    monkeypatch.syspath_prepend(installed_fork)
    (run,) = fit(small("research_fork"), hooks=[Kept()])
    assert run.column("loss") == pytest.approx(run.column("kept_loss"), rel=1e-5)
    assert sum(run.column("kept")) / (8 * 4 * 32) == pytest.approx(0.75, abs=0.05)


@pytest.mark.slow
def test_the_forks_own_tests_pass(installed_fork, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(installed_fork)
    defined = runpy.run_path(str(EXAMPLES / "research_fork/tests/test_goldfish.py"))
    tests = [each for name, each in defined.items() if name.startswith("test_")]
    assert len(tests) == 3
    for test in tests:
        test(**dict.fromkeys(inspect.signature(test).parameters, tmp_path))


@pytest.mark.slow
def test_all_together_are_the_same_in_any_layout_and_after_a_resume(small):
    """The loss term's path is relative to its recipe, and not to the working directory."""

    def code(example, reference):
        return f"{EXAMPLES / example}/{reference}"

    changes = {
        "hooks.goldfish.type": code("research_fork", "src/goldfish/__init__.py:Goldfish"),
    }
    changes["hooks.outliers"] = small("middle_layer_loss").hooks["outliers"] | {
        "type": code("middle_layer_loss", "outliers.py:PenalizeOutliers")
    }
    for example in (
        "ema_subclass",
        "gradient_guard",
        "parameter_state",
        "custom_event",
        "clip_by_parameter",
        "mup",
    ):
        for name, entry in small(example).hooks.items():
            if entry and "type" in entry:
                changes[f"hooks.{name}"] = entry | {"type": code(example, entry["type"])}
    assert len(changes) == 9
    lion = {"match": "*.0.mlp.*", "name": code("own_optimizer", "lion.py:Lion")}
    changes |= {"optimizer": {"name": "muon", "groups": [lion]}, "model.tie_embeddings": False}
    changes["hooks.find_plateau.min_gain"] = 0.5  # so that there is a plateau in these few steps
    assert_verified(small("loss_term", changes))


def test_the_own_layers(small):
    """The first layer's two parts, against their formulas."""

    class Compares(Probe):
        modules = ("*.0.pre_mlp_layernorm", "*.0.mlp", "*.0.*.linear_qkv", "*.0.*.core_attention")

        def on_module_output(self, event):
            self._seen.append(event.output.detach().movedim(event.sample_axis, 0))

        def on_train_start(self, event):
            self._seen.append({k: v.detach().clone() for k, v in event.run.parameters().items()})

    recipe = small("own_layer", {"train.train_iters": 1, "model.init_method_std": 0.2})
    weights, fused, context, normed, mixed = fit(recipe, hooks=[Compares()])[0].seen
    up, down = (weights[f"decoder.layers.0.mlp.{name}.weight"] for name in ("up", "down"))
    torch.testing.assert_close(mixed, ((normed @ up.T).relu() ** 2 - 0.45) @ down.T)
    heads, groups = recipe.model.num_attention_heads, recipe.model.query_groups
    parts = fused.unflatten(-1, (groups, heads // groups + 2, -1))
    query, key, value = parts[..., :-2, :], parts[..., -2, :], parts[..., -1, :]
    scores = torch.einsum("bqghd,bkgd->bghqk", query, key) / query.size(-1) ** 0.5
    distances = torch.arange(32)[:, None] - torch.arange(32)
    slopes = 2 ** (-8 * torch.arange(1, heads + 1) / heads).view(groups, -1, 1, 1)
    shares = (scores - slopes * distances).where(distances >= 0, -torch.inf).softmax(-1)
    torch.testing.assert_close(context, torch.einsum("bghqk,bkgd->bqghd", shares, value).flatten(2))
