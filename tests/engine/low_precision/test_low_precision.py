"""Runs in FP8 and FP4: emulated everywhere, and by Transformer Engine where there is one."""

import json
import shutil
from importlib.util import find_spec

import pytest
import torch
from support import (
    DP2,
    ONE_RANK,
    PP2_VPP2,
    TP2,
    Probe,
    Weights,
    fit,
    read_tensors,
    same_weights,
    weights_at,
)

from megatron_bridge import Hook, InputError, export_checkpoint
from megatron_bridge.testing import Interrupt

pytestmark = pytest.mark.slow

DELAYED = {"fp8": "hybrid", "fp8_amax_history_len": 3}
MIXED = DELAYED | {"fp8_layers": [1, 4], "fp4": "nvfp4", "fp4_layers": [2]}
STATISTICS = {"hooks.quantization_statistics": {"every": 2}}
QKV = "decoder.layers.0.self_attention.linear_qkv"


def emulated(plan, dtype="fp32"):
    return {"hooks.mixed_precision": {"dtype": dtype, "backend": "emulated", **plan}}


def same_checkpoints(left, right):
    return same_weights(read_tensors(left.checkpoint()), read_tensors(right.checkpoint()))


def continued(workspace, outcome, *settings, layout=ONE_RANK, hooks=()):
    """From a copy of the run."""
    recipe = workspace.recipe(layout[1], *settings)
    shutil.copytree(outcome.result.directory, recipe.run_dir)
    return fit(recipe, hooks, nproc=layout[0])[0]


class Tensors(Probe):
    def on_tensor_quantized(self, event):
        tensors = event.values.clone(), event.rounded, event.scales
        self._seen.append((event.step, event.name, event.operand, *tensors))


@pytest.fixture(scope="module")
def plain(shared_workspace):
    return shared_workspace.fit()[0]


@pytest.fixture(scope="module")
def mixed(shared_workspace):
    return shared_workspace.fit(emulated(MIXED), STATISTICS, hooks=[Tensors()])[0]


@pytest.mark.parametrize(
    ("plan", "dtype"),
    [
        ({"fp8": "e4m3"}, "fp32"),
        ({"fp8": "hybrid", "fp8_recipe": "current"}, "fp16"),
        ({"fp8": "e4m3", "fp8_recipe": "block"}, "fp32"),
        ({"fp8": "e4m3", "fp8_recipe": "mx"}, "bf16"),
        ({"fp4": "nvfp4"}, "fp32"),
    ],
)
def test_each_recipe_trains_close_to_fp32(workspace, plain, plan, dtype):
    (outcome,) = workspace.fit(emulated(plan, dtype))
    assert outcome.column("loss") != plain.column("loss")
    assert outcome.column("loss") == pytest.approx(plain.column("loss"), rel=0.01)
    assert outcome.column("grad_norm") == pytest.approx(plain.column("grad_norm"), rel=0.1)


@pytest.mark.quick
def test_only_the_planned_layers_compute_with_rounded_tensors(workspace):
    class Outputs(Tensors):
        modules = ("*.linear_qkv",)

        def on_module_output(self, event):
            self._seen.append((event.step, event.name, "output", None, event.output, None))

    one_pass = {"train.train_iters": 2, "train.micro_batch_size": 8}
    (outcome,) = workspace.fit(emulated(MIXED), one_pass, hooks=[Outputs()])
    seen = {(name, kind): tensor for _, name, kind, _, tensor, _ in outcome.seen}
    assert {name.split(".")[2] for name, kind in seen if kind == "input"} == {"0", "1", "3"}
    for name in QKV, QKV.replace("0", "1"):
        expected = seen[name, "input"] @ seen[name, "weight"].T
        torch.testing.assert_close(seen[name, "output"].flatten(0, 1), expected)


@pytest.mark.parametrize("algorithm", ["max", "most_recent"])
def test_a_delayed_scale_comes_from_the_steps_before(workspace, algorithm):
    plan = DELAYED | {"fp8_margin": 1, "fp8_amax_compute_algo": algorithm, "fp8_layers": [1]}
    (outcome,) = workspace.fit(emulated(plan), {"train.train_iters": 6}, hooks=[Tensors()])
    history = read_tensors(outcome.checkpoint(), "scaling/")[f"{QKV}/amax_history"]
    for column, (operand, top) in enumerate(
        {"input": 448, "weight": 448, "gradient": 57344}.items()
    ):
        seen = [[e for e in outcome.seen if e[:3] == (step, QKV, operand)] for step in range(1, 7)]
        amax = [max(each[3].abs().max().item() for each in step) for step in seen]
        assert history[:, column].tolist() == amax[::-1][:3]
        for step in range(1, 6):
            past = max(amax[:step][-3:]) if algorithm == "max" else amax[step - 1]
            assert [e[5].item() for e in seen[step]] == pytest.approx([top / past / 2] * 4)


def test_statistics_follow_the_formulas_at_their_steps_alone(mixed):
    logged = [line["step"] for line in mixed.metrics if any("quantization" in k for k in line)]
    assert logged == [2, 4]
    assert sum(key.startswith("quantization/") for key in mixed.metrics[-1]) == 3 * 3 * 4
    for layer in "decoder.layers.0", "decoder.layers.1":
        seen = [e[3:] for e in mixed.seen if e[0] == 4 and layer in e[1] and e[2] == "input"]
        values, rounded, scales = (
            torch.cat([each.flatten() for each in kind]) for kind in zip(*seen, strict=True)
        )
        expected = {
            "underflow": (rounded[values != 0] == 0).double().mean(),
            "error": (rounded - values).norm() / values.norm(),
            "scale_min": scales[scales > 0].min(),
            "scale_max": scales.max(),
        }
        for name, value in expected.items():
            found = mixed.metrics[-1][f"quantization/{layer}/input/{name}"]
            assert found == pytest.approx(value.item(), rel=1e-4)


def test_statistics_need_something_to_measure(workspace):
    with pytest.raises(InputError, match="no layer is quantised"):
        workspace.fit(STATISTICS)


def test_watching_evaluating_and_recomputing_change_nothing(workspace, mixed):
    (unwatched,) = workspace.fit(emulated(MIXED))
    busy = {
        "model.recompute_granularity": "full",
        "data.valid": workspace.text_of(3),
        "hooks.evaluation": {"every": 1},
    }
    (outcome,) = workspace.fit(emulated(MIXED), busy, hooks=[Tensors()])
    assert same_checkpoints(unwatched, mixed)
    assert same_checkpoints(unwatched, outcome)
    assert sorted(each[:3] for each in outcome.seen) == sorted(each[:3] for each in mixed.seen)


@pytest.mark.engine
@pytest.mark.parametrize("layout", [TP2, PP2_VPP2], ids=["tp", "vpp"])
def test_a_run_resumes_bit_for_bit_and_in_another_layout(workspace, mixed, layout):
    settings = emulated(MIXED), {"model.recompute_granularity": "full"}, STATISTICS
    whole = workspace.fit(*settings, layout=layout)[0]
    half = workspace.fit(*settings, layout=layout, hooks=[Interrupt(at=2)])[0]
    resumed = continued(workspace, half, *settings, layout=layout)
    assert resumed.history == whole.history
    assert same_checkpoints(resumed, whole)
    assert whole.column("loss") == pytest.approx(mixed.column("loss"), rel=0.005)
    assert whole.column("grad_norm") == pytest.approx(mixed.column("grad_norm"), rel=0.05)

    moved = continued(workspace, half, *settings)
    before, after = (read_tensors(each.checkpoint(), "scaling/") for each in (half, moved))
    assert len(before) == len(after) == 8
    assert all(torch.equal(after[key][2], before[key][0]) for key in before)


class SplitsTheSequence(Probe):
    """Runs a column-parallel layer on whole rows, and then on this rank's half of them."""

    def on_train_start(self, event):
        layer, rank = dict(event.run.engine.model.modules())[QKV], event.run.ranks.tp_rank
        whole = torch.randn(16, 2, 32, generator=torch.Generator().manual_seed(0))
        before = layer.sequence_parallel, layer.allreduce_dgrad
        for is_split in False, True:
            layer.sequence_parallel, layer.allreduce_dgrad = is_split, not is_split
            inputs = (whole.chunk(2)[rank] if is_split else whole).clone().requires_grad_()
            output, _ = layer(inputs)
            of_inputs, of_weight = torch.autograd.grad(
                output.square().sum(), (inputs, layer.weight)
            )
            of_half = of_inputs if is_split else of_inputs.chunk(2)[rank]
            self._seen.append([each.tolist() for each in (output, of_half, of_weight)])
        layer.sequence_parallel, layer.allreduce_dgrad = before


@pytest.mark.engine
def test_sequence_parallelism_changes_no_product(workspace):
    settings = emulated({"fp8": "e4m3", "fp8_recipe": "mx"}), {"train.train_iters": 1}
    for outcome in workspace.fit(*settings, layout=TP2, hooks=[SplitsTheSequence()]):
        whole, split = outcome.seen
        assert whole == split


def test_all_ranks_share_their_delayed_scales(workspace):
    outcomes = workspace.fit(emulated(DELAYED), layout=DP2, hooks=[Tensors()])
    first, second = ([e[5].item() for e in each.seen if e[0] > 1] for each in outcomes)
    assert first == second != []


def test_a_rollback_takes_the_scales_back(workspace, mixed):
    class Once(Hook):
        def on_step_end(self, event):
            if event.step == 3 and not event.run.rollbacks:
                event.run.request_rollback("a test", skip_data=False)

    (outcome,) = workspace.fit(emulated(MIXED), {"hooks.checkpoint.every": 2}, hooks=[Once()])
    assert same_checkpoints(outcome, mixed)


def test_low_precision_is_switched_on_off_and_changed_at_a_resume(
    workspace, plain, mixed, tmp_path
):
    longer = {"train.train_iters": 5}
    on = continued(workspace, plain, longer, emulated(MIXED))
    off = continued(workspace, mixed, longer)
    assert on.column("loss")[4] == pytest.approx(off.column("loss")[4], rel=0.01)
    assert read_tensors(off.checkpoint(), "scaling/") == {}
    manifest = json.loads((off.checkpoint() / "manifest.json").read_text())
    assert "fp8" not in manifest["precision"]  # earlier releases can read it

    changed = continued(workspace, mixed, longer, emulated(DELAYED | {"fp8_amax_history_len": 8}))
    histories = read_tensors(changed.checkpoint(), "scaling/")
    assert histories[f"{QKV}/amax_history"].count_nonzero(0).tolist() == [4] * 3
    assert histories[f"{QKV.replace('0', '2')}/amax_history"].count_nonzero(0).tolist() == [1] * 3

    names = [read_tensors(each.checkpoint(), "weights/").keys() for each in (plain, mixed)]
    assert names[0] == names[1]
    export_checkpoint(mixed.checkpoint(), tmp_path / "export")
    assert (tmp_path / "export/model.safetensors").exists()


def test_lora_trains_beside_a_rounded_base(workspace):
    lora = {"hooks.lora": {"rank": 2}}
    (exact,) = workspace.fit(lora)
    outcomes = workspace.fit(emulated(MIXED), lora, STATISTICS, layout=TP2, hooks=[Weights()])
    first, last = weights_at(0, outcomes), weights_at(4, outcomes)
    changed = {name for name in first if not torch.equal(first[name], last[name])}
    assert changed == {name for name in first if "lora" in name}
    assert outcomes[0].column("loss")[0] != exact.column("loss")[0]
    assert outcomes[0].column("grad_norm") == pytest.approx(exact.column("grad_norm"), rel=0.1)


def test_a_model_without_megatrons_layers_is_refused(workspace):
    workspace.write("own.py", "import torch\ndef build():\n    return torch.nn.Linear(2, 2)\n")
    model = {"model.family": f"{workspace.folder}/own.py:build"}
    with pytest.raises(InputError, match="this model has none"):
        workspace.fit(emulated(DELAYED), model)


@pytest.mark.gpu
@pytest.mark.engine
@pytest.mark.skipif(not find_spec("transformer_engine"), reason="needs Transformer Engine")
@pytest.mark.parametrize(
    ("plan", "capability"),
    [
        ({}, (8, 0)),
        (DELAYED | {"fp8_layers": [2, 3]}, (8, 9)),
        (DELAYED | {"quantized_params": True}, (8, 9)),
        ({"fp8": "hybrid", "fp8_recipe": "current", "quantized_params": True}, (8, 9)),
        ({"fp8": "e4m3", "fp8_recipe": "block"}, (9, 0)),
        ({"fp8": "e4m3", "fp8_recipe": "mx"}, (10, 0)),
        (MIXED, (10, 0)),
    ],
)
def test_transformer_engine_trains_resumes_and_hands_over(workspace, plan, capability):
    if torch.cuda.get_device_capability() < capability:
        pytest.skip(f"needs compute capability {capability}")
    sizes = {"hidden_size": 128, "ffn_hidden_size": 256, "seq_length": 64}
    base = {f"model.{key}": size for key, size in sizes.items()} | {
        "device": "cuda",
        "deterministic": True,
        "data.valid": workspace.text_of(16),
        "hooks.mixed_precision": {"dtype": "bf16"},
    }
    real = {"hooks.mixed_precision": {"backend": "transformer_engine", **plan}}
    (local,) = workspace.fit(base)
    (whole,) = workspace.fit(base, real, {"hooks.evaluation.every": 1}, STATISTICS if plan else {})
    assert whole.column("loss") == pytest.approx(local.column("loss"), rel=0.02)
    names = [read_tensors(each.checkpoint(), "weights/").keys() for each in (local, whole)]
    assert names[0] == names[1]
    (half,) = workspace.fit(base, real, hooks=[Interrupt(at=2)])
    assert same_checkpoints(continued(workspace, half, base, real), whole)
    for other in {}, emulated(plan | {"quantized_params": False}, "bf16"):
        moved = continued(workspace, half, base, other)
        assert moved.column("loss") == pytest.approx(whole.column("loss"), rel=0.02)
