"""Mixtures of experts, against transformers' Mixtral and across layouts."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import (
    Probe,
    assert_resumes_exactly,
    assert_same_metrics,
    documents,
    json_lines,
    local_weights,
    whole_weights,
)

from megatron_bridge.core.shapes import parameter_shapes

pytestmark = [pytest.mark.engine, pytest.mark.slow]

EXPERTS, COEFFICIENT = 4, 0.5
MOE = {"num_experts": EXPERTS, "aux_loss_coeff": COEFFICIENT, "ffn_hidden_size": 24}
MIXED = {"model.moe": MOE | {"layer_freq": 2, "shared_expert_intermediate_size": 8}}
SP2 = {"parallel.tp": 2, "parallel.sequence_parallel": True}


class FirstStep(Probe):
    def on_train_start(self, event):
        self._weights = whole_weights([local_weights(event.run)])
        shapes = parameter_shapes(event.run.recipe.model, 257)
        assert shapes == dict(event.run.parameter_shapes)

    def on_forward_start(self, event):
        self._seen.append(event.batch.clone())

    def on_gradients_ready(self, event):
        self._norms = event.norms()


def mixtral_of(ours):
    """A one-layer model that computes with our tensors, so that gradients reach them."""
    config = transformers.MixtralConfig(
        vocab_size=257,
        hidden_size=32,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=EXPERTS,
        rope_parameters={"rope_type": "default", "rope_theta": 10000.0},
        experts_implementation="eager",
    )
    layer = {name.removeprefix("decoder.layers.0."): value for name, value in ours.items()}
    q, k, v = layer["self_attention.linear_qkv.weight"].view(2, 32, 32).split([16, 8, 8], dim=1)
    fc1, fc2 = (
        torch.stack([layer[f"mlp.experts.{n}.linear_fc{i}.weight"] for n in range(EXPERTS)])
        for i in (1, 2)
    )
    theirs = {
        "input_layernorm.weight": layer["input_layernorm.weight"],
        "self_attn.q_proj.weight": q.flatten(0, 1),
        "self_attn.k_proj.weight": k.flatten(0, 1),
        "self_attn.v_proj.weight": v.flatten(0, 1),
        "self_attn.o_proj.weight": layer["self_attention.linear_proj.weight"],
        "post_attention_layernorm.weight": layer["pre_mlp_layernorm.weight"],
        "mlp.gate.weight": layer["mlp.router.weight"],
        "mlp.experts.gate_up_proj": fc1,
        "mlp.experts.down_proj": fc2,
    }
    theirs = {f"layers.0.{name}": value for name, value in theirs.items()}
    theirs["embed_tokens.weight"] = ours["embedding.word_embeddings.weight"]
    theirs["norm.weight"] = ours["decoder.final_layernorm.weight"]
    model = transformers.MixtralModel(config)
    return lambda tokens: torch.func.functional_call(
        model, theirs, (tokens,), {"output_router_logits": True}, strict=False
    )


def switch_loss(logits):
    choices = F.one_hot(logits.topk(2).indices, EXPERTS).float().mean((0, 1))
    return EXPERTS * (choices * logits.softmax(-1).mean(0)).sum()


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["seq_aux_loss", "aux_loss"])
def test_loss_and_gradients_match_transformers(workspace, kind):
    data = {"train": workspace.write("d.jsonl", json_lines(documents(40))), "whole_documents": True}
    changes = {"model.moe": MOE | {"router_load_balancing_type": kind}, "model.num_layers": 1}
    changes |= {"train.train_iters": 1, "model.init_method_std": 0.2, "data": data}
    (outcome,) = workspace.fit(changes, hooks=[probe := FirstStep()])
    weights = {name: value.requires_grad_() for name, value in probe._weights.items()}
    model, loss, balance = mixtral_of(weights), 0, 0
    for batch in probe.seen:
        output, real = model(batch.tokens), batch.loss_mask.bool()
        logits = output.last_hidden_state @ weights["embedding.word_embeddings.weight"].T
        loss += F.cross_entropy(logits[real], batch.labels[real], reduction="sum")
        routed = output.router_logits[0].view(*real.shape, EXPERTS)
        groups = (
            [routed[real]] if kind == "aux_loss" else map(torch.Tensor.__getitem__, routed, real)
        )
        balance += sum(len(each) * switch_loss(each) for each in groups)
    count = sum(batch.loss_mask.sum() for batch in probe.seen)
    assert count < 8 * 16, "some of it must be padding"
    ((loss + COEFFICIENT * balance) / count).backward()
    assert outcome.column("loss") == pytest.approx([(loss / count).item()], rel=1e-5)
    assert outcome.column("moe/balancing_loss") == pytest.approx(
        [(balance / count).item()], rel=1e-5
    )
    expected = {name: value.grad.norm().item() for name, value in weights.items()}
    assert probe._norms == pytest.approx(expected, rel=1e-4)


@pytest.fixture(scope="module")
def train(shared_workspace):
    common = {"train.train_iters": 20, "data.valid": shared_workspace.text_of(9), **MIXED}
    common |= {
        "optimizer.lr": 1e-3,
        "numeric_checks.params_norm": True,
        "hooks.layer_statistics": {"every": 10},
    }
    common |= {"hooks.finetune": {"freeze": "*.2.mlp.experts.3.*"}}
    return lambda *layout: shared_workspace.fit(common, layout=layout)[0]


@pytest.fixture(scope="module")
def reference(train):
    return train(1, {})


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (4, {"parallel.ep": 2, "train.micro_batch_size": 1}),
        (4, {"parallel.ep": 2, "parallel.cp": 2, "train.micro_batch_size": 4, **SP2}),
        (2, {"parallel.ep": 2, "parallel.shard": "parameters"}),
        (4, {"parallel.ep": 2, "parallel.pp": 2, "model.recompute_granularity": "full"}),
        (2, {"parallel.pp": 2, "parallel.vpp": 2, "parallel.shard": "none"}),
    ],
    ids=str,
)
def test_twenty_steps_match_one_rank(train, reference, ranks, changes):
    assert_same_metrics(train(ranks, changes), reference)


def test_one_ranks_expert_trains_alone(workspace):
    changes = MIXED | {"hooks.finetune": {"train": "*.experts.0.*"}}
    outcome, _ = workspace.fit(changes, layout=(2, {"parallel.ep": 2}))
    assert_same_metrics(outcome, workspace.fit(changes)[0])


def test_a_resume_is_exact_and_takes_another_spread(workspace):
    changes = MIXED | {"model.dropout": 0.1, "hooks.mixed_precision": {"dtype": "bf16"}}
    unbroken = assert_resumes_exactly(workspace, changes, layout=(2, {"parallel.ep": 2}))
    again = {"init_from": unbroken.checkpoint(), "optimizer.lr": 0, "train.train_iters": 1}
    (one,) = workspace.fit(MIXED, again)
    assert_same_metrics(workspace.fit(MIXED, again, layout=(4, {"parallel.ep": 4}))[0], one)


@pytest.mark.gpu(count=2)
def test_nccl_matches_the_cpu(train, reference):
    assert_same_metrics(train(2, {"parallel.ep": 2, "device": "cuda"}), reference)
