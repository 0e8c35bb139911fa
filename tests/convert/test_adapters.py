"""Any adapter that declares its merge can be exported, and old LoRA checkpoints still load."""

import functools

import pytest
import torch
from pretrained_models import load, recipe_for, save_model, tensors_in
from support import ONE_RANK, Probe, fit, same_weights

from megatron_bridge import (
    InputError,
    SplitLinear,
    evaluate_checkpoint,
    export_checkpoint,
    generate_text,
)
from megatron_bridge.checkpoint.manifest import read_manifest, write_manifest
from megatron_bridge.hooks import Export, FineTune, LoRA, Patch
from megatron_bridge.testing import Interrupt

SMALL = {"model.num_layers": 2, "data.split": [99, 1], "optimizer.lr": 0.05}
GPT = {"model.family": "gpt", "model.num_query_groups": 4}
TP2_PP2 = (4, {"parallel.tp": 2, "parallel.pp": 2})


def scale_outputs(module):
    linear = SplitLinear(module)
    module.gain = linear.parameter(torch.ones(linear.out_features), out_axis=0)
    linear.adapt(lambda inputs, output: output * module.gain)
    linear.declare_merge(weight="gain.unsqueeze(1) * weight", bias="gain * bias")
    return module


def scale_inputs(module):
    linear = SplitLinear(module)
    module.log_gain = linear.parameter(torch.zeros(linear.in_features), in_axis=0)
    module.register_forward_pre_hook(lambda _, inputs: inputs[0] * module.log_gain.exp())
    linear.declare_merge(weight="weight * log_gain.exp()")
    return module


def shift_outputs(module):
    linear = SplitLinear(module)
    module.shift = linear.parameter(torch.zeros(linear.out_features), out_axis=0)
    linear.adapt(lambda inputs, output: output + module.shift)
    linear.declare_merge(bias="bias + shift")
    return module


class DoRA(LoRA):
    def add_parameters(self, linear):
        super().add_parameters(linear)
        linear.module.gain = linear.parameter(torch.ones(linear.out_features), out_axis=0)
        merged = "(weight + lora_scale * (lora_b @ lora_a))"
        factor = f"gain * weight.norm(dim=1) / {merged}.norm(dim=1)"
        linear.declare_merge(weight=f"({factor}).unsqueeze(1) * {merged}", bias=f"{factor} * bias")

    def adapted_output(self, linear, inputs, output):
        module = linear.module
        with torch.no_grad():
            merged = module.weight + self.scale() * module.lora_b @ module.lora_a
            before = linear.sum_over_inputs(module.weight.square().sum(1))
            after = linear.sum_over_inputs(merged.square().sum(1))
        factor = module.gain * (before / after).sqrt()
        return super().adapted_output(linear, inputs, output) * factor


class Logits(Probe):
    def on_eval_batch_end(self, event):
        self._seen.append((event.batch["tokens"].tolist(), event.logits().tolist()))


@pytest.mark.slow
@pytest.mark.engine
@pytest.mark.parametrize(
    ("family", "layout"), [({}, ONE_RANK), (GPT, TP2_PP2)], ids=["llama", "gpt-tp2-pp2"]
)
def test_own_adapters_export_to_the_same_logits(workspace, family, layout):
    patches = [
        Patch(replace="*.linear_qkv", build=scale_outputs),
        Patch(replace="*.linear_fc2", build=scale_inputs),
    ]
    hooks = [
        FineTune(patches=patches),
        LoRA(targets="*.linear_qkv"),  # on top of another adapter
        DoRA(targets=["*.linear_proj", "*.linear_fc1"]),
        Export(),
        Logits(),
    ]
    run = workspace.fit(SMALL, family, {"data.packing": False}, layout=layout, hooks=hooks)[-1]
    directory = run.result.directory
    model = load(directory / "export")
    assert run.seen
    for tokens, logits in run.seen:
        torch.testing.assert_close(model(torch.tensor(tokens)).logits, torch.tensor(logits))
    again = export_checkpoint(directory, workspace.folder / "again")
    assert same_weights(tensors_in(again), tensors_in(directory / "export"))
    greedy = model.generate(torch.tensor([list(b"The")]), max_new_tokens=4, do_sample=False)
    expected = bytes(greedy[0, 3:].tolist()).decode(errors="replace")
    assert generate_text(directory, "The", max_tokens=4, temperature=0) == expected


def test_a_merge_that_the_format_cannot_hold_is_refused(workspace):
    base, out = save_model("llama3", workspace.folder / "base"), workspace.folder / "out"
    shifts = FineTune(patches=[Patch(replace="*.linear_qkv", build=shift_outputs)], train="*shift")
    (run,) = fit(recipe_for(workspace, base), hooks=[shifts])
    with pytest.raises(InputError, match="adds a bias, and the layer has none"):
        export_checkpoint(run.checkpoint(), out)
    with pytest.raises(InputError, match="peft holds only LoRA"):
        export_checkpoint(run.checkpoint(), out, format="peft")
    assert not out.exists()


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("weight * gian", "no tensor gian. Did you mean gain?"),
        ("weight * gain", r"weight='weight \* gain'"),
        ("weight.T", r"the shape \(2, 3\), not \(3, 2\)"),
        ("weight +", "invalid syntax"),
        ("weight.zero_()", "is not allowed"),
        ("weight * abs(gain)", "is not allowed"),
        ("weight.data", "is not allowed"),
        ("weight * gain.unsqueeze(1)", "gain is merged already"),
    ],
)
def test_a_faulty_formula_is_refused_when_it_is_declared(formula, message):
    linear = SplitLinear(scale_outputs(torch.nn.Linear(2, 3)))
    with pytest.raises(InputError, match=message):
        linear.declare_merge(weight=formula)


def edit_manifest(checkpoint, **fields):
    write_manifest(checkpoint, read_manifest(checkpoint).model_copy(update=fields))


class Squashed(LoRA):
    def adapted_output(self, linear, inputs, output):
        return super().adapted_output(linear, inputs.tanh(), output)


class SquashedInTheFirstRelease(Squashed):
    def add_parameters(self, linear):
        super().add_parameters(linear)
        linear.module.register_buffer("own_formula", torch.ones(()))


def lora_by_its_names(module):
    linear, hook = SplitLinear(module), LoRA()
    hook.add_parameters(linear)
    linear.adapt(functools.partial(hook.adapted_output, linear))
    return module


def test_a_patch_with_the_names_of_loras_tensors_needs_no_declaration(workspace):
    patch = Patch(replace="*.linear_proj", build=lora_by_its_names)
    (by_name,) = workspace.fit(SMALL, hooks=[FineTune(patches=[patch], train="*.lora_?"), Export()])
    (declared,) = workspace.fit(SMALL, hooks=[LoRA(targets="*.linear_proj"), Export()])
    exports = [tensors_in(run.result.directory / "export") for run in (by_name, declared)]
    assert same_weights(*exports)


def lora_with_an_unsaved_scale(module):
    lora_by_its_names(module).register_buffer("lora_scale", torch.ones(()), persistent=False)
    return module


def embedding_with_loras_names(module):
    module.lora_a = torch.nn.Parameter(torch.zeros(2, module.weight.shape[1]))
    module.lora_b = torch.nn.Parameter(torch.zeros(module.weight.shape[0], 2))
    module.register_buffer("lora_scale", torch.ones(()))
    return module


@pytest.mark.parametrize(
    "patch",
    [
        Patch(replace="*.linear_proj", build=lora_with_an_unsaved_scale),
        Patch(replace="*word_embeddings", build=embedding_with_loras_names),
    ],
)
def test_a_patch_that_only_resembles_lora_is_refused_before_training(workspace, patch):
    with pytest.raises(InputError, match=r"has no place for .*lora_a"):
        workspace.fit(SMALL, hooks=[FineTune(patches=[patch]), Export()])
    assert not list(workspace.folder.glob("run*/checkpoints/step_*"))


def test_lora_of_the_first_release_exports_without_declared_merges(workspace):
    (run,) = workspace.fit(SMALL, hooks=[LoRA()])
    declared = export_checkpoint(run.checkpoint(), workspace.folder / "declared")
    edit_manifest(run.checkpoint(), merges=None)
    by_name = export_checkpoint(run.checkpoint(), workspace.folder / "by-name")
    assert same_weights(tensors_in(by_name), tensors_in(declared))

    # A hook's saved options are no way around --trust-code.
    options = {"patches": [{"replace": "*.mlp", "build": "parts.py:build"}]}
    edit_manifest(run.checkpoint(), hooks={"finetune": {"built_in_options": options}})
    with pytest.raises(InputError, match=r"parts\.py:build.*--trust-code"):
        evaluate_checkpoint(run.checkpoint())


def test_an_own_formula_of_the_first_release_resumes_and_is_not_merged_as_lora(workspace):
    (old,) = workspace.fit(SMALL, hooks=[SquashedInTheFirstRelease(), Interrupt(at=2)])
    edit_manifest(old.checkpoint(), merges=None)
    with pytest.raises(InputError, match=r"has no place for .*lora_a"):
        export_checkpoint(old.checkpoint(), workspace.folder / "out", ignore_patches=True)
    (resumed,) = workspace.fit(SMALL, {"run_dir": old.result.directory}, hooks=[Squashed()])
    metrics = evaluate_checkpoint(resumed.checkpoint(), hooks=[Squashed()])
    assert resumed.result.step == 4
    with pytest.raises(InputError, match=r"has no place for .*lora_a"):
        export_checkpoint(resumed.checkpoint(), workspace.folder / "out", ignore_patches=True)
    assert metrics["val/loss"] == resumed.result.metrics["val/loss"]
