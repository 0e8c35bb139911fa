"""LoRA against its formula, in every layout, and through checkpoints."""

import json

import pytest
import torch
import torch.nn.functional as F
from support import DP2, PP2_VPP2, TP2, Probe, Weights, read_tensors, same_weights, weights_at

from megatron_bridge import Hook, InputError, SplitLinear, evaluate_checkpoint, export_checkpoint
from megatron_bridge.hooks import FineTune, LoRA, Patch
from megatron_bridge.testing import Interrupt

pytestmark = pytest.mark.slow

RANK, ALPHA = 3, 7.0  # bf16 cannot hold their ratio
LORA = {"hooks.lora": {"rank": RANK, "alpha": ALPHA}, "optimizer.lr": 1e-2}
GPT = {"model.family": "gpt", "model.num_query_groups": 4}
EVALUATED = {"data.split": [99, 1], "hooks.ema.decay": 0.5}
TP2_DP2 = (4, {"parallel.tp": 2})


class Norms(Probe):
    def on_gradients_ready(self, event):
        self._seen.append(event.norms())


class Overlap(Probe):
    def on_train_start(self, event):
        self._seen.append(event.run.engine.optimizer.replicas[0].ddp_config.overlap_grad_reduce)


def assert_same_run(actual, expected):
    """Both end with a `Norms`."""
    for name in ("loss", "grad_norm", "val/loss", "val/ema/loss"):
        assert actual.column(name) == pytest.approx(expected.column(name), rel=1e-4), name
    for ours, theirs in zip(actual.seen, expected.seen[-len(actual.seen) :], strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)


class Merged(torch.nn.Module):
    """The formula, with the adapter merged into the weight in every forward pass."""

    def __init__(self, base):
        super().__init__()
        outputs, inputs = base.weight.shape
        self.weight, self.bias = base.weight, base.bias
        self.lora_a = torch.nn.Parameter(torch.empty(RANK, inputs))
        torch.nn.init.kaiming_uniform_(self.lora_a, a=5**0.5)
        self.lora_b = torch.nn.Parameter(torch.zeros(outputs, RANK))

    def forward(self, x):
        return F.linear(x, self.weight + ALPHA / RANK * self.lora_b @ self.lora_a, self.bias), None


class ByFormula(Hook):
    def on_model_built(self, event):
        event.freeze("*")
        event.patch("*.linear_*", Merged)


@pytest.fixture(scope="module")
def one_rank(shared_workspace):
    return shared_workspace.fit(LORA, EVALUATED, hooks=[Weights(), Norms()])[0]


@pytest.mark.engine
@pytest.mark.parametrize("family", [{}, GPT], ids=["llama", "gpt"])
def test_training_under_tensor_parallelism_follows_the_formula(workspace, family):
    plain = {"optimizer.lr": LORA["optimizer.lr"]}
    (expected,) = workspace.fit(family, plain, EVALUATED, hooks=[ByFormula(), Norms()])
    actual = workspace.fit(family, LORA, EVALUATED, layout=TP2, hooks=[Norms()])[0]
    assert_same_run(actual, expected)
    stored, reference = (read_tensors(each.checkpoint(), "weights/") for each in (actual, expected))
    for name, values in reference.items():
        torch.testing.assert_close(stored.pop(name), values, rtol=1e-3, atol=1e-4)
    patches = json.loads((actual.checkpoint() / "manifest.json").read_text())["patches"]
    assert sorted(stored) == sorted(f"{name}.lora_scale" for name in patches)
    assert len(patches) == 16


@pytest.mark.engine
@pytest.mark.parametrize(("layout", "recompute"), [(TP2_DP2, "full"), (PP2_VPP2, "selective")])
def test_any_layout_starts_and_trains_alike(workspace, one_rank, layout, recompute):
    settings = {"model.recompute_granularity": recompute, "numeric_checks.replica_hash_every": 1}
    hooks = [Overlap(), Weights(), Norms()]
    outcomes = workspace.fit(LORA, EVALUATED, settings, layout=layout, hooks=hooks)
    assert_same_run(outcomes[0], one_rank)
    before, after = weights_at(0, outcomes), weights_at(4, outcomes)
    assert same_weights(before, weights_at(0, [one_rank]))
    for name in before:
        assert torch.equal(before[name], after[name]) != (".lora_" in name), name
    assert outcomes[0].hooks[0].seen == [layout is TP2_DP2]


@pytest.mark.engine
def test_a_run_resumes_in_other_layouts_but_not_with_another_alpha(workspace, one_rank):
    here = {"run_dir": workspace.folder / "here"}
    workspace.fit(LORA, EVALUATED, here, layout=TP2, hooks=[Interrupt(at=2)])
    with pytest.raises(InputError, match=r"but alpha 14 gives 4\.66.*Set alpha back to 7\."):
        workspace.fit(LORA, EVALUATED, here, {"hooks.lora.alpha": 14})
    resumed = workspace.fit(LORA, EVALUATED, here, layout=DP2, hooks=[Norms()])[0]
    assert resumed.metrics[-1]["val/ema/loss"] == pytest.approx(
        one_rank.metrics[-1]["val/ema/loss"], rel=1e-4
    )
    for name in ("loss", "grad_norm"):
        assert resumed.column(name) == pytest.approx(one_rank.column(name), rel=1e-4)


@pytest.mark.engine
def test_bf16_with_dropout_resumes_to_the_bit_and_keeps_its_scale(workspace):
    here = {"run_dir": workspace.folder / "here"}
    settings = LORA | {
        "hooks.lora.dropout": 0.25,
        "model.num_layers": 2,
        "hooks.mixed_precision.dtype": "bf16",
        "numeric_checks.replica_hash_every": 1,
    }
    unbroken = workspace.fit(settings, layout=TP2)[0]
    # Recomputation must repeat the masks.
    settings |= {"model.recompute_granularity": "full"}
    workspace.fit(settings, here, layout=TP2, hooks=[Interrupt(at=2)])
    resumed = workspace.fit(settings, here, layout=TP2)[0]
    assert resumed.history == unbroken.history
    stored = read_tensors(resumed.checkpoint())
    assert same_weights(stored, read_tensors(unbroken.checkpoint()))
    scale = stored["weights/decoder.layers.0.mlp.linear_fc1.lora_scale"]
    assert torch.equal(scale, torch.tensor(ALPHA / RANK))
    assert all(".lora_" in key for key in stored if key.startswith("optimizer/"))


def test_dropout_acts_in_training_only(workspace, one_rank):
    (dropped,) = workspace.fit(LORA, EVALUATED, {"hooks.lora.dropout": 0.5})
    assert dropped.column("loss")[0] == one_rank.column("loss")[0]
    assert dropped.column("loss")[1] != one_rank.column("loss")[1]
    metrics = evaluate_checkpoint(dropped.result.directory)
    assert metrics["val/loss"] == dropped.result.metrics["val/loss"]


def test_init_from_a_plain_checkpoint_and_from_an_adapted_one(workspace, one_rank):
    at_start = EVALUATED | {"hooks.evaluation.at_start": True, "train.train_iters": 1}
    (plain,) = workspace.fit(EVALUATED)
    for source in plain, one_rank:
        (branch,) = workspace.fit(LORA, at_start, {"init_from": source.result.directory})
        assert branch.column("val/loss")[0] == source.result.metrics["val/loss"]
    adapted = {"init_from": one_rank.result.directory}
    with pytest.raises(InputError, match="Set alpha back to 7"):
        workspace.fit(LORA, adapted, {"hooks.lora.alpha": 1})
    with pytest.raises(InputError, match=r"lora_a with the shape .* Use the options"):
        workspace.fit(LORA, adapted, {"hooks.lora.rank": 2})


def test_eval_needs_no_hook_named(workspace):
    hook = LoRA(rank=2, targets="*.linear_qkv", train="*norm*")
    (outcome,) = workspace.fit(EVALUATED, hooks=[hook])
    metrics = evaluate_checkpoint(outcome.result.directory)
    for name in ("val/loss", "val/ema/loss"):
        assert metrics[name] == outcome.result.metrics[name]
    with pytest.raises(InputError, match="Set alpha back to 16"):
        evaluate_checkpoint(outcome.result.directory, ["hooks.lora.alpha=1"])


class DoRA(LoRA):
    def add_parameters(self, linear):
        super().add_parameters(linear)
        linear.module.gain = linear.parameter(torch.ones(linear.out_features), out_axis=0)

    def adapted_output(self, linear, inputs, output):
        module = linear.module
        with torch.no_grad():
            merged = module.weight + self.scale() * module.lora_b @ module.lora_a
            before, after = (
                linear.sum_over_inputs(each.float().square().sum(1))
                for each in (module.weight, merged)
            )
        length = module.gain * (before / after).sqrt().to(output.dtype)
        return super().adapted_output(linear, inputs, output) * length


def gains(module):
    """A gain on each input feature's share, and one on the whole output."""
    linear = SplitLinear(module)
    module.of_inputs = linear.parameter(torch.randn(linear.in_features) / 10, in_axis=0)
    module.overall = linear.parameter(torch.ones(()))

    def change(inputs, output):
        weighted = inputs * module.of_inputs * linear.share_with_inputs(module.overall)
        gate = linear.sum_over_inputs(weighted.sum(-1, keepdim=True)) + module.overall
        return output * linear.share_with_outputs(gate)

    linear.adapt(change)
    return module


def after_a_plain_linear(norm):
    return torch.nn.Sequential(norm, torch.nn.Linear(32, 32))


@pytest.mark.engine
def test_own_adapters_and_plain_linears_compose_with_finetune_under_tensor_parallelism(workspace):
    patches = [
        Patch(replace="*.1.mlp.linear_fc?", build=gains),
        Patch(replace="decoder.final_layernorm", build=after_a_plain_linear),
    ]
    hooks = [
        DoRA(targets=["*.linear_*", "*.linear_fc1", "*.final_layernorm.1"], train="*.0.input_*"),
        FineTune(patches=patches, freeze="*.final_layernorm.1.*", train="*.3.input_*"),
        Norms(),
    ]
    split = workspace.fit(EVALUATED, layout=TP2, hooks=hooks)[0]
    (whole,) = workspace.fit(EVALUATED, hooks=hooks)
    assert_same_run(split, whole)
    trained = {name for name, norm in whole.seen[-1].items() if norm}
    assert {name for name in trained if not name.endswith(("lora_a", "lora_b", "gain"))} == {
        *(f"decoder.layers.{i}.input_layernorm.weight" for i in (0, 3)),
        *(f"decoder.layers.1.mlp.linear_fc{i}.{k}" for i in "12" for k in ("of_inputs", "overall")),
    }
    assert "decoder.final_layernorm.1.lora_a" in trained
    with pytest.raises(InputError, match="Add the hook"):
        evaluate_checkpoint(whole.result.directory)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 0, "dropout": 1}, r"(?s)hooks\.lora\.rank.*hooks\.lora\.dropout"),
        ({"targets": []}, r"hooks\.lora\.targets"),
        ({"targets": "*.mlp"}, r"targets: decoder\.layers\.3\.mlp: expected a linear layer"),
        (
            {"targets": ["linear_qkv", "*.q_proj"], "train": "norm"},
            r"(?s)try '\*linear_qkv\*'.*'\*\.q_proj'.*train: no parameter matches 'norm'",
        ),
    ],
)
def test_bad_options_are_refused(workspace, options, message):
    with pytest.raises(InputError, match=message):
        workspace.fit({"hooks.lora": options})


def halve(module):
    module.register_forward_hook(lambda _, __, output: (output[0] / 2, output[1]))
    return module


class Squashed(LoRA):
    def adapted_output(self, linear, inputs, output):
        return super().adapted_output(linear, inputs.tanh(), output)


def test_an_adapter_hides_neither_another_patch_nor_another_formula(workspace, notices):
    halving = FineTune(patches=[{"replace": "*.linear_fc2", "build": halve}])
    run = {"run_dir": workspace.folder / "run", "data.split": [99, 1]}
    workspace.fit(run, hooks=[halving, LoRA(), Interrupt(at=1)])
    for use in (
        lambda: workspace.fit(run, hooks=[LoRA()]),
        lambda: evaluate_checkpoint(run["run_dir"]),
        lambda: export_checkpoint(run["run_dir"], workspace.folder / "out"),
    ):
        with pytest.raises(InputError, match=r"patch(ed| on) decoder.layers.0.mlp.linear_fc2"):
            use()
    notices.clear()
    workspace.fit({"init_from": run["run_dir"]}, hooks=[LoRA()])
    assert "had a patch on decoder.layers.0.mlp.linear_fc2, and this run does not" in notices.text
    with pytest.raises(InputError, match=r"lora_a with the shape \(8, 32\), but this run's is \(2"):
        workspace.fit({"init_from": run["run_dir"]}, hooks=[LoRA(rank=2)])
    with pytest.raises(InputError, match=r"has no place for .*lora_a.*declare_merge"):
        workspace.fit({"hooks.export": {}}, hooks=[Squashed()])
