"""`kernels`: the same run from compiled ones, and how they are chosen, shown and recorded."""

import json

import pytest
import torch
from support import (
    DP2,
    ONE_RANK,
    Probe,
    assert_resumes_exactly,
    assert_same_metrics,
    in_one_launch,
    needs_compiler,
)

from megatron_bridge import Hook, InputError
from megatron_bridge.engine.kernels import compiled, grouped, selection
from megatron_bridge.testing import Interrupt

pytestmark = pytest.mark.slow

COMPILED = {"kernels": "compiled"}
# Dense layers, routed experts and a shared one, and a loss that takes two backward paths.
MIXED = {
    "model.moe": {"num_experts": 4, "layer_freq": 2, "shared_expert_intermediate_size": 48},
    "loss.terms": {"cross_entropy": {"label_smoothing": 0.1}, "z_loss": {"weight": 1e-3}},
    "train.train_iters": 20,
}
ON_TWO_RANKS = {
    "tp2": {"parallel.tp": 2, "parallel.sequence_parallel": True},
    "pp2 x vpp2": {"parallel.pp": 2, "parallel.vpp": 2},
    "cp2": {"parallel.cp": 2},
    "ep2": {"parallel.ep": 2, "parallel.overlap_param_gather": True},
    "zero2": {"parallel.shard": "gradients"},
    "zero3": {"parallel.shard": "parameters"},
}
ON_A_CPU = {"attention": "sdpa", "packed_attention": "sdpa"}
PARTS = "loss", "norm", "swiglu", "rotation"


class KeepsKernels(Probe):
    def on_train_start(self, event):
        self._seen = event.run.kernels


@pytest.fixture(scope="module")
def eager_run(shared_workspace):
    return shared_workspace.fit(MIXED)[0]


@pytest.fixture(scope="module")
def compiled_runs(shared_workspace):
    """Most layouts have the same shapes, so ranks that train them all compile each kernel once."""
    jobs = {
        name: (shared_workspace.recipe(parallel, MIXED, COMPILED), [KeepsKernels()])
        for name, parallel in ON_TWO_RANKS.items()
    }
    return in_one_launch(jobs, nproc=2, timeout=800)[0]


def assert_compiled_and_the_same(outcome, eager_run):
    assert outcome.seen == dict.fromkeys(PARTS, "compiled") | ON_A_CPU | {"experts": "grouped"}
    assert_same_metrics(outcome, eager_run)


@needs_compiler
@pytest.mark.engine
def test_compiled_kernels_give_the_eager_run(workspace, eager_run):
    assert_compiled_and_the_same(*workspace.fit(MIXED, COMPILED, hooks=[KeepsKernels()]), eager_run)


@needs_compiler
@pytest.mark.timeout(900)  # the first case waits for all the runs
@pytest.mark.parametrize("layout", ON_TWO_RANKS)
def test_compiled_kernels_give_the_eager_run_on_two_ranks(compiled_runs, eager_run, layout):
    assert_compiled_and_the_same(compiled_runs[layout], eager_run)


@pytest.mark.gpu
def test_cuda_compiles_by_default_and_gives_the_cpus_run(workspace, eager_run, notices):
    (outcome,) = workspace.fit(MIXED, {"device": "cuda"}, hooks=[KeepsKernels()])
    assert [outcome.seen[part] for part in (*PARTS, "experts")] == ["compiled"] * 4 + ["grouped"]
    assert "failed their checks" not in notices.text
    assert_same_metrics(outcome, eager_run)


@needs_compiler
@pytest.mark.parametrize(
    "changes",
    [
        {"model.family": "gpt", "model.num_query_groups": None, "model.dropout": 0.1},
        {"model.qk_layernorm": True, "model.recompute_granularity": "full"},
        {"model.recompute_granularity": "selective", "model.recompute_modules": ["layernorm"]},
    ],
    ids=["gpt with dropout", "normed heads, recomputed", "recomputed norms"],
)
def test_other_models_compile_too(workspace, changes):
    assert_same_metrics(*workspace.fit(changes, COMPILED), *workspace.fit(changes))


class EditsAroundNorms(Hook):
    def on_model_built(self, event):
        def hooked(norm):
            norm.register_forward_hook(lambda _, inputs, output: output + 0.1 * inputs[0])
            return norm

        def pre_hooked(norm):
            norm.register_forward_pre_hook(lambda _, inputs: (inputs[0] + 0.01,))
            return norm

        event.patch("decoder.layers.0.*_layernorm", hooked)
        event.patch("decoder.layers.1.*_layernorm", pre_hooked)

        def backward_hooked(norm):
            norm.register_full_backward_hook(lambda _, of_inputs, __: (2 * of_inputs[0],))
            return norm

        event.patch("decoder.layers.3.*_layernorm", backward_hooked)
        event.patch("decoder.layers.2.*_layernorm", lambda norm: torch.nn.LayerNorm(32))


@needs_compiler
def test_a_norms_hooks_and_patches_take_effect(workspace):
    runs = (workspace.fit(each, hooks=[EditsAroundNorms()])[0] for each in (COMPILED, {}))
    assert_same_metrics(*runs)


class Looks(Hook):
    modules: tuple = ("*_layernorm",)

    def on_module_output(self, event):
        assert event.output.square().mean() == pytest.approx(1, rel=0.2)

    def on_loss_ready(self, event):
        assert event.token_losses.isfinite().all()


@needs_compiler
def test_a_compiled_run_resumes_exactly_and_a_look_changes_no_bit(workspace):
    unbroken = assert_resumes_exactly(workspace, COMPILED, ONE_RANK)
    (watched,) = workspace.fit(COMPILED, {"train.train_iters": 6}, hooks=[Looks()])
    assert watched.history == unbroken.history


@needs_compiler
def test_kernels_are_shown_and_recorded_and_a_change_is_announced(workspace, notices, capsys):
    (stopped,) = workspace.fit({"hooks.console": True}, hooks=[Interrupt(at=2)])
    shown = "kernels eager loss, norm, swiglu, rotation; sdpa attention, packed attention\n"
    assert shown in capsys.readouterr().out
    manifest = json.loads((stopped.checkpoint() / "manifest.json").read_text())
    assert manifest["kernels"] == dict.fromkeys(PARTS, "eager") | ON_A_CPU
    workspace.fit(COMPILED, {"run_dir": stopped.result.directory})
    told = [line.strip() for line in notices.text.splitlines() if " kernel: " in line]
    assert told == [f"{part} kernel: eager -> compiled" for part in PARTS]


@torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)})
def test_only_an_explicit_choice_needs_a_compiler(workspace):
    assert workspace.fit(MIXED, {"train.train_iters": 1})[0].result.step == 1
    for setting in COMPILED, {"compile": True}:
        with pytest.raises(InputError, match=r"on rank 0, there is no C\+\+ compiler"):
            workspace.fit(setting)


class AsOnAFaultyGpu(Hook):
    """Has the CPU's kernels checked. On the last rank one is wrong, and one does not run."""

    def on_setup(self, event):
        selection.is_gpu = lambda world: True
        if event.run.ranks.rank == 1:
            compiled.swiglu = lambda both: both.chunk(2, -1)[0]
            grouped.grouped_linear = lambda *_: 1 / 0


class KeepsWarnings(Probe):
    def on_setup(self, event):
        selection._log.warning = lambda text, *values: self._seen.append(text % values)


@needs_compiler
def test_a_kernel_that_fails_on_one_rank_is_dropped_on_all_unless_it_was_asked_for(workspace):
    changes = MIXED | {"train.train_iters": 2}
    hooks = [AsOnAFaultyGpu(), KeepsKernels(), KeepsWarnings()]
    outcomes = workspace.fit(changes, layout=DP2, hooks=hooks)
    ((warning,), others) = (outcome.seen for outcome in outcomes)
    assert others == []
    assert "compiled swiglu on rank 1: differs from its formula" in warning
    assert "grouped experts on rank 1: ZeroDivisionError" in warning
    plain = {"swiglu": "eager", "experts": "sequential"}
    for outcome in outcomes:
        assert outcome.hooks[1].seen == dict.fromkeys(PARTS, "compiled") | ON_A_CPU | plain
    assert_same_metrics(outcomes[0], *workspace.fit(changes))
    with pytest.raises(InputError, match="kernels=compiled: compiled swiglu on rank 1: differs"):
        workspace.fit(changes, COMPILED, layout=DP2, hooks=hooks)
