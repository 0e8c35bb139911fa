"""Models that users build, against plain PyTorch loops and against our own."""

import copy
import functools
import importlib
import inspect
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from jobs import ROOT
from support import DP2, PP2_VPP2, TP2, Probe, fit, read_tensors

from megatron_bridge import InputError, Recipe, Trainer, evaluate_checkpoint
from megatron_bridge.losses import L1, CrossEntropy, Huber, MeanSquaredError
from megatron_bridge.models import custom_checks
from megatron_bridge.testing import Interrupt

PENDULUM = ROOT / "examples/pendulum/recipe.yaml"


class TwoHeads(torch.nn.Module):
    """With what plain modules have and Megatron's do not: buffers, a scalar, an unused weight."""

    def __init__(self, normalised=False):
        super().__init__()
        self.decoder = torch.nn.Linear(3, 8)
        self.norm = torch.nn.BatchNorm1d(8) if normalised else torch.nn.Identity()
        self.output_layer, self.unused = torch.nn.Linear(8, 6), torch.nn.Linear(2, 2)
        self.gain = torch.nn.Parameter(torch.tensor(0.5))
        self.register_buffer("shift", torch.randn(3))

    def forward(self, point):
        output = self.output_layer(self.norm(self.decoder(point - self.shift)).tanh()) * self.gain
        return {"logits": output[:, :4], "place": output[:, 4:]}


def points():
    return [
        {"point": point, "labels": int(point[0] > 0), "place": point[1:].double().numpy() * 3}
        for point in torch.randn(30, 3)
    ]


def own(workspace, *overrides, **model):
    loss = (
        CrossEntropy()
        + 2 * Huber(target="place")
        + L1(target="place")
        + MeanSquaredError(target="place")
    )
    values = {
        "model": {"family": TwoHeads, **model},
        "data": {"train": f"{__file__}:points", "split": [4, 1]},
        "loss": loss,
        "optimizer": {"lr": 0.01, "weight_decay": 0, "clip_grad": 0},
        "scheduler": {"lr_decay_style": "constant"},
        "hooks": {"console": False, "ema": {"decay": 0.5}},
    }
    workspace.runs += 1
    file = workspace.write(
        "own.yaml", Recipe.from_dict(workspace.recipe().to_dict() | values).to_yaml()
    )
    return Recipe.load(file, functools.reduce(dict.__or__, overrides, {}))


class Tape(Probe):
    def on_train_start(self, event):
        self._start = event.run.engine.model.chunks[0].state_dict()
        self._start = {name: value.clone() for name, value in self._start.items()}

    def on_forward_start(self, event):
        self._seen.append(event.batch.clone())


@pytest.mark.slow
@pytest.mark.engine
def test_a_plain_module_trains_as_in_a_plain_loop(workspace):
    (outcome,) = fit(own(workspace, {"train.micro_batch_size": 8}), hooks=[tape := Tape()])
    model = TwoHeads()
    model.load_state_dict(tape._start)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, (0.9, 0.95), weight_decay=0)
    for batch, line in zip(tape.seen, outcome.metrics, strict=True):
        logits, place = model(batch["point"]).values()
        pair = place.double(), batch["place"]
        loss = F.cross_entropy(logits, batch["labels"]) + 2 * F.huber_loss(*pair)
        loss = loss + F.l1_loss(*pair) + F.mse_loss(*pair)
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-5)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    torch.testing.assert_close(
        read_tensors(outcome.checkpoint(), "weights/"), dict(model.state_dict())
    )
    run = {"run_dir": workspace.folder / "carried", "train.micro_batch_size": 2}
    fit(own(workspace, run), [Interrupt(at=2)], nproc=2)
    resumed = fit(own(workspace, run), nproc=3)[0]
    for line, expected in zip(resumed.history, outcome.history, strict=True):
        assert line == pytest.approx(expected, rel=1e-4)
    assert line["val/ema/loss"] != line["val/loss"]


@pytest.mark.slow
def test_running_statistics_resume_exactly_in_bf16(workspace):
    settings = {"hooks.mixed_precision.dtype": "bf16", "model.options.normalised": True}
    unbroken = fit(own(workspace, settings), nproc=2)[0]
    recipe = own(workspace, settings)
    fit(recipe, [Interrupt(at=2)], nproc=2)
    assert fit(recipe, nproc=2)[0].history == unbroken.history


def test_a_negative_label_is_no_label_and_a_large_one_is_refused(workspace):
    def losses(*labels):
        items = [{"point": torch.ones(3), "labels": label} for label in labels]
        recipe = own(workspace, {"data.split": None, "train.train_iters": 1})
        return Trainer(recipe, datasets={"train": items}, loss=CrossEntropy()).fit().metrics["loss"]

    assert losses(3, -100) == pytest.approx(losses(3))
    with pytest.raises(InputError, match="labels must lie in 0 to 3"):
        losses(4)


def causal_lm():
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16, "vocab_size": 257}
    dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **dropout))


def test_a_transformers_model_trains_on_text(workspace):
    values = workspace.recipe({"train.micro_batch_size": 8}).to_dict()
    recipe = Recipe.from_dict(values | {"model": {"family": causal_lm, "seq_length": 16}})
    (outcome,) = fit(recipe, hooks=[tape := Tape()])
    model, batch = causal_lm(), tape.seen[0]
    model.load_state_dict(tape._start)
    expected = F.cross_entropy(model(batch.tokens).logits.mT, batch.labels)
    assert outcome.column("loss")[0] == pytest.approx(expected.item(), rel=1e-5)
    assert outcome.column("loss")[-1] < expected


def megatron_gpt(context, own_forward):
    from megatron.core.models.gpt import GPTModel

    class WithOwnForward(GPTModel):
        def forward(self, input_ids, position_ids, attention_mask):
            return super().forward(input_ids, position_ids, attention_mask)

    return (WithOwnForward if own_forward else GPTModel)(**context.megatron)


@pytest.mark.slow
@pytest.mark.engine
@pytest.mark.parametrize("own_forward", [False, True])
def test_megatrons_modules_run_in_any_layout(workspace, shared_workspace, own_forward):
    shared = {"data.split": [99, 1], "optimizer.lr": 3e-4}
    expected = shared_workspace.reference(shared, {"model.family": "gpt"})
    model = {"family": f"{__file__}:megatron_gpt", "options": {"own_forward": own_forward}}
    for stop, layout in [(1, TP2), (3, PP2_VPP2), (4, DP2)]:
        run = {"run_dir": workspace.folder / "own", "model": model}
        outcomes = workspace.fit(shared, run, layout=layout, hooks=[Interrupt(at=stop)])
    for line, expected_line in zip(outcomes[0].history, expected.history, strict=True):
        assert line == pytest.approx(expected_line, rel=1e-4)


@pytest.mark.slow
def test_the_pendulum_example_learns(tmp_path):
    overrides = {"run_dir": tmp_path, "hooks.evaluation.at_start": True, "device": "cpu"}
    (outcome,) = fit(Recipe.load(PENDULUM, overrides))
    before, *_, after = outcome.column("val/ema/loss/l1")
    assert after < 0.03 * before
    with pytest.raises(InputError, match=r"pendulum.py:network.*--trust-code"):
        evaluate_checkpoint(tmp_path)
    assert evaluate_checkpoint(tmp_path, trust_code=True)["val/ema/loss/l1"] == after


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.options.depth": 2}, "model.options: .* unexpected keyword argument 'depth'"),
        ({"model.family": f"{__file__}:TwoHead"}, "model.family: .* Did you mean TwoHeads"),
        ({"model.family": f"{__file__}:points"}, "must return a torch.nn.Module"),
        ({"model.family": "torch.nn:Tanh"}, "no parameters|every parameter is frozen"),
        ({"parallel.pp": 2}, "a plain module can only be data-parallel"),
        ({"data.train": "builtin:python"}, "a model without model.seq_length reads no tokens"),
        (
            {"loss.dtype_policy": "strict"},
            "the prediction is torch.float32, and the target torch.float64",
        ),
        (
            {"loss.terms.l1.prediction": "logits"},
            r"has the shape \(2, 4\), and the target \(2, 2\)",
        ),
        ({"loss.terms.l1.target": "plaec"}, "no 'plaec' in .* Did you mean place"),
    ],
)
def test_a_model_that_cannot_run_says_what_to_change(workspace, overrides, message):
    with pytest.raises(InputError, match=message):
        Trainer(own(workspace, overrides)).fit()


def changed_gpt(context, rotary=None, **changes):
    from megatron.core.models.gpt import GPTModel

    config = copy.copy(context.megatron["config"])
    vars(config).update(changes)
    return GPTModel(**{**context.megatron, "config": config, **(rotary or {})})


def losses_of(workspace, *settings, **options):
    model = {"model.family": f"{__file__}:changed_gpt", "model.options": options}
    quick = {"train.train_iters": 2, "model.init_method_std": 0.2, "hooks.checkpoint": False}
    return workspace.fit(quick, model, *settings)[0].column("loss")


LLAMA = {"model.base_family": "llama"}
WINDOW = {"sliding_window": 4, "window_attn_skip_freq": 2}
CAPS = {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0, "no_rope_freq": 2}


@pytest.mark.engine
@pytest.mark.parametrize(
    ("keys", "options", "as_keys"),
    [
        ({}, {}, {}),
        (WINDOW | CAPS, {}, WINDOW | CAPS),
        ({}, {"window_size": [3, 0], "window_attn_skip_freq": 2}, WINDOW),
        ({}, {"softmax_scale": 0.05}, {"softmax_scale": 0.05}),
        (
            {},
            {"rotary": {"seq_len_interpolation_factor": 4}},
            {"rope_scaling": {"rope_type": "linear", "factor": 4}},
        ),
    ],
)
def test_the_context_describes_a_llama_and_megatrons_settings_take_effect(
    workspace, keys, options, as_keys
):
    keys, as_keys = ({f"model.{key}": each[key] for key in each} for each in (keys, as_keys))
    built_in = {"model.family": "llama", "train.train_iters": 2, "model.init_method_std": 0.2}
    expected = workspace.fit(built_in, as_keys)[0].column("loss")
    assert losses_of(workspace, LLAMA, keys, **options) == pytest.approx(expected, rel=1e-6)
    if as_keys:
        assert workspace.reference(built_in).column("loss") != pytest.approx(expected, rel=1e-4)


@pytest.mark.engine
def test_interleaved_rope_is_megatrons(workspace):
    class Compares(Probe):
        def on_loss_computed(self, event):
            model, batch = event.run.engine.model.chunks[0]._wrapped, event.batch
            logits = model(batch.tokens, batch.position_ids, None)[..., :257]
            self._seen.append(float((event.logits() - logits).abs().max()))

    model = {"family": f"{__file__}:changed_gpt", "options": {"rotary_interleaved": True}}
    settings = {f"model.{key}": value for key, value in model.items()}
    quick = {"train.train_iters": 1, "model.init_method_std": 0.2}
    assert max(workspace.fit(LLAMA, settings, quick, hooks=[Compares()])[0].seen) < 1e-4


@pytest.mark.engine
@pytest.mark.parametrize(
    "change",
    [
        {"softmax_type": "learnable"},
        {"mtp_num_layers": 1},
        {"num_moe_experts": 4},
        {"qk_clip": True},
        {"layernorm_zero_centered_gamma": True},
    ],
)
def test_megatrons_settings_that_our_layers_lack_are_refused(workspace, change):
    with pytest.raises(InputError, match=f"changed_gpt sets {min(change)}, "):
        losses_of(workspace, **change)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"sliding_window": 4}, "model.sliding_window: .* does not apply it"),
        ({"softmax_scale": 0.1}, "model.softmax_scale: .* does not apply it"),
        ({"norm_placement": "post"}, "model.norm_placement: it is for the built-in families"),
        ({"hidden_dropout": 0.1}, r"Did you mean (model\.)?dropout\?"),
    ],
)
def test_keys_that_a_plain_module_would_ignore_are_refused(workspace, model, message):
    values = workspace.recipe().to_dict()
    with pytest.raises(InputError, match=message):
        fit(Recipe.from_dict(values | {"model": {"family": causal_lm, "seq_length": 16} | model}))


# Of the fields that Megatron reads in the code that ours stands in for, those that take effect
# here, or that change no result.
APPLIED = """
    attention_dropout attn_logit_softcapping bf16 calculate_per_token_loss context_parallel_size
    embedding_init_method fp16 hidden_size init_method kv_channels mrope_section num_attention_heads
    num_layers num_query_groups params_dtype pipeline_model_parallel_layout
    pipeline_model_parallel_size position_embedding_type rotary_base rotary_interleaved
    sequence_parallel virtual_pipeline_model_parallel_size window_attn_skip_freq
"""
NEUTRAL = """
    apply_query_key_layer_scaling attention_softmax_in_fp32 masked_softmax_fusion
    memory_efficient_layer_norm persist_layer_norm perform_initialization use_cpu_initialization
    cuda_graph_impl cuda_graph_scope inference_cuda_graph_scope flash_decode rmsnorm_impl
    materialize_only_last_token_logits attention_cp_layout transformer_impl
"""
OF_A_REFUSED_FEATURE = ("mtp", "moe_", "kitchen", "offload")


@pytest.mark.engine
def test_no_setting_of_the_code_that_ours_replaces_is_overlooked():
    replaced = "transformer.dot_product_attention", "transformer.torch_norm"
    replaced += "models.gpt.gpt_model", "models.gpt.gpt_layer_specs"
    sources = (inspect.getsource(importlib.import_module(f"megatron.core.{n}")) for n in replaced)
    read = set(re.findall(r"config\.([a-z_0-9]+)", "".join(sources)))
    checked = set(re.findall(r'"(\w+)"', inspect.getsource(custom_checks)))
    unknown = read - checked - {*APPLIED.split(), *NEUTRAL.split()}
    assert [
        name for name in unknown if not any(each in name for each in OF_A_REFUSED_FEATURE)
    ] == []


def test_a_custom_models_default_ffn_size_is_the_first_releases(workspace):
    model = {"model.family": f"{__file__}:changed_gpt", "model.ffn_hidden_size": None}
    assert workspace.recipe(model).model.ffn_size == 96
    assert workspace.recipe(model, {"model.base_family": "gpt"}).model.ffn_size == 128
