"""The update: one factor for unscaling, the token count and clipping, and what hooks see of it."""

import pytest
import torch
from megatron.core import optimizer as megatron_optimizer
from megatron.core.transformer.moe import moe_utils
from support import ONE_RANK, Probe, adam_states, read_tensors, same_weights
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_bridge import Hook, InputError

pytestmark = pytest.mark.engine

CLIP = 0.05
SMALL = {"model.num_layers": 1, "train.train_iters": 3, "optimizer.clip_grad": CLIP}


class MasksFromStepTwo(Hook):
    """The token count then needs a correction that is no power of two."""

    def on_forward_start(self, event):
        if event.step > 1:
            event.batch.loss_mask[:, 11:] = 0


class FollowsAdam(Probe):
    """Checks each step against the first moment's plain formula."""

    edits: bool = False

    def on_gradients_ready(self, event):
        state = event.run.parameter_state("moments")
        squares = sum(each.double().square().sum().item() for each in state.gradients.values())
        shards = event.run.gradient_shards().values()
        assert sum(each.double().square().sum().item() for each in shards) == pytest.approx(squares)
        self._seen.append((event.grad_norm, squares))
        norm = event.grad_norm
        if self.edits:
            for gradient in state.gradients.values():
                gradient.data[::2] = 0.25
            norm = float(torch.cat(list(state.gradients.values())).double().norm())
        clipping, beta = CLIP / (norm + 1e-6), event.run.recipe.optimizer.betas[0]
        for name, gradient in state.gradients.items():
            state[name] = beta * state[name] + (1 - beta) * clipping * gradient

    def on_weights_updated(self, event):
        with pytest.raises(InputError, match="Read them in on_gradients_ready"):
            event.run.gradient_shards()
        expected = event.run.parameter_state("moments")
        for slot in event.run.engine.optimizer.slots:
            name = slot.shard.name
            found, wanted = adam_states(event.run)[name]["exp_avg"], expected[name]
            assert (found - wanted).norm() <= 1e-6 * wanted.norm()
            assert torch.equal(slot.live, slot.master.to(slot.live.dtype))


class ReadsBeforeUnscaling(Probe):
    def on_gradients_ready(self, event):
        shards = event.run.gradient_shards(unscale=False).values()
        self._seen.append(float(torch.cat(list(shards)).norm()) / event.grad_norm)


def test_counting_zeros_leaves_the_gradients_scaled(workspace):
    """Unscaling after a masked step would copy every gradient."""
    hooks = [MasksFromStepTwo(), ReadsBeforeUnscaling()]
    (run,) = workspace.fit(SMALL, {"numeric_checks.num_zeros": True}, hooks=hooks)
    assert run.seen == pytest.approx([1, 11 / 16, 11 / 16], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "shard"),
    [
        ("fp32", None),
        ("fp16", None),
        ("fp16", "optimizer"),
        ("bf16", "gradients"),
        ("fp16", "parameters"),
    ],
)
def test_a_hook_reads_true_gradients_and_changes_nothing(workspace, dtype, shard):
    layout = (2, {"parallel.shard": shard}) if shard else ONE_RANK
    settings = SMALL | {"hooks.mixed_precision.dtype": dtype}
    unread = workspace.fit(settings, layout=layout, hooks=[MasksFromStepTwo()])[0]
    read = workspace.fit(settings, layout=layout, hooks=[MasksFromStepTwo(), FollowsAdam()])
    assert read[0].history == unread.history
    tensors = read_tensors(read[0].checkpoint())
    without_state = {key: each for key, each in tensors.items() if not key.startswith("states/")}
    assert same_weights(without_state, read_tensors(unread.checkpoint()))
    assert len(read[0].seen) == 3
    for shares in zip(*(each.seen for each in read), strict=True):
        norm, squares = shares[0][0], sum(each for _, each in shares)
        assert norm > CLIP
        assert squares**0.5 == pytest.approx(norm, rel=1e-5)


def test_an_edit_to_the_gradients_takes_effect(workspace):
    hooks = [MasksFromStepTwo(), FollowsAdam(edits=True)]
    (outcome,) = workspace.fit(SMALL, {"hooks.mixed_precision.dtype": "fp16"}, hooks=hooks)
    assert outcome.column("skipped") == [False] * 3


def test_a_parameter_that_a_hook_holds_has_its_true_gradient(workspace):
    class Holds(Probe):
        def on_gradients_ready(self, event):
            if event.step == 1:
                self._held = event.run.parameters("*final_layernorm*")
            ((name, weight),) = self._held.items()
            self._seen.append(weight.main_grad.norm().item() / event.norms()[name])

    fp16 = {"hooks.mixed_precision.dtype": "fp16"}
    (outcome,) = workspace.fit(SMALL, fp16, hooks=[MasksFromStepTwo(), Holds()])
    assert outcome.seen == pytest.approx([1.0] * 3)


class Writes(TorchDispatchMode):
    """The operators that write to more than a few values."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator._schema.is_mutable:
            written = args[0] if isinstance(args[0], list) else [args[0]]
            if max(each.numel() for each in written) > 100:
                self.names.append(operator.overloadpacket.__name__)
        return operator(*args, **(kwargs or {}))


def test_the_update_is_adam_and_one_copy(workspace):
    class Watches(Probe):
        def on_phase_end(self, event):
            if event.name == "gradient_sync" and event.run.progress.step == 2:
                self._writes = Writes().__enter__()

        def on_gradients_ready(self, event):
            event.norms()

        def on_weights_updated(self, event):
            if event.step == 2:
                self._writes.__exit__(None, None, None)
                self._seen = self._writes.names

    fp16 = {"hooks.mixed_precision.dtype": "fp16"}
    (outcome,) = workspace.fit(SMALL, fp16, hooks=[MasksFromStepTwo(), Watches()])
    assert outcome.seen == ["_fused_adamw_", "_foreach_copy_"]


def test_an_installed_transformer_engine_changes_nothing(workspace, monkeypatch):
    def needs_a_gpu(*args, **kwargs):
        raise RuntimeError("Transformer Engine was called")

    settings = SMALL | {"model.moe.num_experts": 4}
    (expected,) = workspace.fit(settings)
    monkeypatch.setattr(moe_utils, "te_general_gemm", needs_a_gpu)
    monkeypatch.setattr(megatron_optimizer, "Adam", needs_a_gpu)
    monkeypatch.setattr(megatron_optimizer, "USING_PYTORCH_OPTIMIZER", False)
    assert workspace.fit(settings)[0].history == expected.history
