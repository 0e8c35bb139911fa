"""Sequence and context parallelism give the run of one rank, and hooks see whole rows."""

import functools
import string

import pytest
import torch
from support import (
    Probe,
    assert_resumes_exactly,
    assert_same_metrics,
    documents,
    json_lines,
)

from megatron_bridge import Hook

pytestmark = [pytest.mark.engine, pytest.mark.slow]

CP2 = {"parallel.cp": 2}
SP2 = {"parallel.tp": 2, "parallel.sequence_parallel": True}

ENCODER = {"model.family": "esm2", "model.num_query_groups": 4}


class ShiftedLoss(Hook):
    """Needs each token's neighbour, and all the logits."""

    def on_loss_computed(self, event):
        losses = event.token_losses
        event.add_loss("smooth", (losses - losses.roll(1, 1)).square(), weight=0.1)
        event.add_loss("sharp", event.logits().amax(-1) + event.outputs["hidden"].mean(-1), 0.1)


class DropsLosses(Hook):
    def on_loss_computed(self, event):
        event.add_loss("some", event.token_losses * (torch.rand_like(event.token_losses) < 0.5))


class Scaled(torch.nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.gain = norm, torch.nn.Parameter(torch.ones(()))

    def forward(self, hidden):
        return self.norm(hidden) * self.gain


class Patches(Hook):
    def on_model_built(self, event):
        event.patch("*.pre_mlp_layernorm", Scaled)


class Shapes(Probe):
    modules: tuple[str, ...] = ("embedding", "embedding.word_embeddings", "decoder.layers.1*")

    def on_module_output(self, event):
        self._seen.append(event.output.shape[1 - event.sample_axis])


@pytest.fixture(scope="module")
def train(shared_workspace):
    packed = {"train": shared_workspace.write("d.jsonl", json_lines(documents(400)))}
    residues = str.maketrans(string.ascii_letters, ("ACDEFGHIKLMNPQRSTVWY" * 3)[:52])
    fasta = "".join(f">p\n{text.translate(residues)}\n" for text in documents(400))
    proteins = {"train": shared_workspace.write("p.fasta", fasta), "mlm_probability": 0.3}
    valid = {"data.split": "98,2", "hooks.layer_statistics": {"every": 10}}
    variants = {
        "plain": ({"model.qk_layernorm": True}, lambda: [Shapes(every=20)]),
        "packed": ({"data": packed | {"packing": True}}, lambda: [Patches(), ShiftedLoss()]),
        "gpt": ({"model.family": "gpt", "model.recompute_granularity": "full"}, list),
        "encoder": (ENCODER | {"data": proteins}, list),
        "packed encoder": (ENCODER | {"data": proteins | {"packing": True}}, list),
        "lora": ({"hooks.lora": {"train": "*layernorm*"}}, list),
    }

    def train(variant, ranks=1, parallel=None):
        changes, hooks = variants[variant]
        layout = ranks, parallel or {}
        steps = {"train": {"train_iters": 20, "micro_batch_size": 4}, "optimizer.lr": 1e-3}
        steps["model.num_layers"] = 4 if variant == "gpt" else 2  # only it is pipelined
        return shared_workspace.fit(changes, valid, steps, layout=layout, hooks=hooks())[0]

    return train


@pytest.fixture(scope="module")
def reference(train):
    return functools.cache(train)


@pytest.mark.parametrize(
    ("variant", "ranks", "parallel"),
    [
        ("plain", 4, CP2 | SP2),
        ("packed", 4, CP2 | SP2),
        ("packed", 4, {"parallel.cp": 4}),
        ("gpt", 4, CP2 | {"parallel.pp": 2, "parallel.vpp": 2}),
        ("gpt", 4, SP2 | {"parallel.pp": 2}),
        ("encoder", 2, CP2 | {"parallel.shard": "parameters"}),
        ("packed encoder", 4, CP2 | SP2),
        ("lora", 2, SP2),
    ],
)
def test_twenty_steps_match_one_rank(train, reference, variant, ranks, parallel):
    outcome = train(variant, ranks, parallel)
    assert_same_metrics(outcome, reference(variant))
    if variant == "plain":
        assert set(outcome.seen) == {16}


def test_a_resume_is_exact_with_dropout_in_bf16(workspace):
    changes = {
        "model": {"dropout": 0.1, "num_layers": 2},
        "train.micro_batch_size": 4,
        "hooks.mixed_precision": {"dtype": "bf16"},
        "hooks.lora": {"dropout": 0.2, "train": "*"},
        "numeric_checks.replica_hash_every": 1,
    }
    changes["hooks.drops"] = {"type": f"{__file__}:DropsLosses"}
    assert_resumes_exactly(workspace, changes, layout=(4, CP2 | SP2))


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("variant", ["plain", "packed"])
@pytest.mark.parametrize("parallel", [CP2, SP2])
def test_nccl_matches_the_cpu(train, reference, variant, parallel):
    assert_same_metrics(train(variant, 2, parallel | {"device": "cuda"}), reference(variant))
