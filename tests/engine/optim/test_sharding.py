"""Each level of `parallel.shard` gives the same run, and checkpoints move between them."""

import pytest
import torch
from support import ONE_RANK, Probe, assert_resumes_exactly, assert_same_metrics, read_tensors

from megatron_bridge import Hook, InputError
from megatron_bridge.testing import Interrupt

pytestmark = [pytest.mark.engine, pytest.mark.slow]

COMMON = {
    "train.train_iters": 20,
    "optimizer.lr": 1e-3,
    "model.tie_embeddings": False,
    "optimizer.groups": [{"match": "decoder.layers.2.*", "lr_mult": 0.5}],
    "numeric_checks": {"params_norm": True, "num_zeros": True},
    "hooks.finetune": {"freeze": ["embedding.*", "decoder.layers.1.mlp.*"]},
    "hooks.ema": {"decay": 0.9},
    "hooks.evaluation.every": 7,
}


def level(shard, ranks=2, **parallel):
    return ranks, {f"parallel.{key}": value for key, value in ({"shard": shard} | parallel).items()}


class SkipsOne(Hook):
    def on_gradients_ready(self, event):
        if event.step == 3:
            event.skip("a test")


@pytest.fixture(scope="module")
def train(shared_workspace):
    valid = {"data.valid": shared_workspace.text_of(9)}

    def train(layout, *changes, hooks=()):
        hooks = [SkipsOne(), *hooks]
        return shared_workspace.fit(COMMON, valid, *changes, layout=layout, hooks=hooks)[0]

    return train


@pytest.fixture(scope="module")
def reference(train):
    return train(ONE_RANK)


@pytest.mark.parametrize(
    "layout",
    [
        level("none", 4, pp=2),
        level("optimizer", 4, pp=2, vpp=2, overlap_param_gather=True),
        level("gradients"),
        level("parameters", 4, tp=2, sequence_parallel=True),
        level("parameters", cp=2),
    ],
    ids=str,
)
def test_twenty_steps_match_one_rank(train, reference, layout):
    assert_same_metrics(train(layout), reference)


def test_a_run_moves_through_all_the_levels(train, reference, tmp_path):
    route = [level("parameters"), level("none"), level("gradients", overlap_param_gather=True)]
    for stop, layout in zip((5, 10, 15), route, strict=True):
        train(layout, {"run_dir": tmp_path}, hooks=[Interrupt(at=stop)])
    train(level("optimizer"), {"run_dir": tmp_path}, hooks=[Interrupt(at=18)])
    outcome = train(level("parameters", 4), {"run_dir": tmp_path})
    for name in "loss", "grad_norm", "params_norm":
        assert outcome.column(name) == pytest.approx(reference.column(name), rel=1e-4)
    torch.testing.assert_close(
        read_tensors(outcome.checkpoint()), read_tensors(reference.checkpoint()), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [
        (level("none"), "fp16"),
        (level("gradients", grad_reduce_in_fp32=False), "bf16"),
        (level("parameters"), "fp16"),
    ],
    ids=str,
)
def test_a_resume_is_exact_with_dropout_in_16_bits(workspace, shared_workspace, layout, dtype):
    changes = {"model.dropout": 0.1, "model.recompute_granularity": "full", "hooks.ema": {}}
    changes |= {"hooks.mixed_precision": {"dtype": dtype}}
    unbroken = assert_resumes_exactly(workspace, changes, layout=layout)
    # On as many ranks, which draw the same masks.
    exact = shared_workspace.reference(
        {"model.dropout": 0.1, "train.train_iters": 6}, layout=(2, {})
    )
    assert unbroken.column("grad_norm") == pytest.approx(exact.column("grad_norm"), rel=0.02)


class Gathers(Probe):
    def on_step_start(self, event):
        if event.step == 2:
            self._profile = torch.profiler.profile().__enter__()
        elif event.step == 3:
            self._profile.__exit__(None, None, None)
            names = {each.name for each in self._profile.events()}
            self._seen, self._profile = [name for name in names if "allgather" in name], None


@pytest.mark.parametrize("shard", ["optimizer", "parameters"])
def test_gloo_gets_no_coalesced_gather_which_can_corrupt_its_heap(workspace, shard):
    small = {"model.num_layers": 1, "train.micro_batch_size": 4}
    outcome, _ = workspace.fit(small, layout=level(shard), hooks=[Gathers()])
    assert not [name for name in outcome.seen if "coalesced" in name]
    assert "c10d::allgather_" in outcome.seen


class Wrapper(torch.nn.Module):
    """Starts from the weights that it wraps, as some adapters do."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.gain = torch.nn.Parameter(inner.linear_fc2.weight.detach().norm(dim=1))

    def forward(self, *arguments, **options):
        output, bias = self.inner(*arguments, **options)
        return output * self.gain, bias


class Patches(Probe):
    def on_model_built(self, event):
        event.patch("decoder.layers.0.mlp", Wrapper)
        event.patch("decoder.final_layernorm", self.halve)
        event.train("*gain")
        shards = event.run.engine.model.shards
        self._seen = [s.name for s in shards if s.parameter.untyped_storage().nbytes() > 4]

    @staticmethod
    def halve(norm):
        norm.weight.data /= 2
        return norm


@pytest.mark.parametrize("branched", [False, True])
def test_patches_see_weights_that_no_rank_keeps(workspace, branched):
    changes = {"hooks.lora": {"targets": "*.linear_qkv"}}
    if branched:
        changes |= {"init_from": workspace.fit()[0].checkpoint()}
    (expected,) = workspace.fit(changes, hooks=[Patches()])
    outcome, _ = workspace.fit(changes, layout=level("parameters"), hooks=[Patches()])
    assert_same_metrics(outcome, expected)
    assert [name for name in outcome.seen if "lora" not in name] == [
        "decoder.layers.0.mlp.gain",
        "decoder.final_layernorm.weight",
    ]


class Sometimes(torch.nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.gain = norm, torch.nn.Parameter(torch.ones(32))

    def forward(self, hidden):
        return self.norm(hidden) * (self.gain if hidden[0, 0, 0] > 0 else 1)


@pytest.mark.parametrize("shard", ["gradients", "parameters"])
def test_a_patchs_parameter_may_go_unused_on_some_ranks(workspace, shared_workspace, shard):
    patch = {"replace": "*.pre_mlp_layernorm", "build": f"{__file__}:Sometimes"}
    changes = {"hooks.finetune.patches": [patch]}
    assert_same_metrics(
        workspace.fit(changes, layout=level(shard))[0], shared_workspace.reference(changes)
    )


class Decays(Hook):
    def on_step_end(self, event):
        for weight in event.run.parameters("*.linear_fc1.weight").values():
            weight.data *= 0.9


@pytest.mark.quick
def test_a_hook_edits_the_weights_where_ranks_hold_them(workspace):
    (expected,) = workspace.fit(hooks=[Decays()])
    assert_same_metrics(workspace.fit(layout=level("gradients"), hooks=[Decays()])[0], expected)
    with pytest.raises(InputError, match=r"only during a pass\. Use run\.parameter_state"):
        workspace.fit(layout=level("parameters", 1), hooks=[Decays()])


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("shard", ["none", "gradients", "parameters"])
def test_nccl_matches_the_cpu(train, reference, shard):
    assert_same_metrics(train(level(shard), {"device": "cuda"}), reference)
