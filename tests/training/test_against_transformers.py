"""The same weights and batches in a plain PyTorch loop over transformers' models."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from reference_models import HEADS, Tape, gpt2, llama

pytestmark = pytest.mark.engine

STEPS, WARMUP, LR, CLIP, DECAY = 10, 2, 3e-3, 1.0, 0.1


@pytest.mark.parametrize(
    ("family", "build", "tied"),
    [("llama", llama, True), ("llama", llama, False), ("gpt", gpt2, True)],
)
def test_losses_gradients_and_weights_match(workspace, family, build, tied):
    settings = {
        "model.family": family,
        "model.num_query_groups": 2 if family == "llama" else HEADS,
        "model.tie_embeddings": tied,
        "train.train_iters": STEPS,
        "scheduler.lr_warmup_iters": WARMUP,
        "optimizer": {"lr": LR, "clip_grad": CLIP, "weight_decay": DECAY},
    }
    (outcome,) = workspace.fit(settings, hooks=[tape := Tape()])

    model, convert = build(tied)
    parameters = dict(model.named_parameters())
    assert parameters.keys() == convert(tape._start).keys()
    model.load_state_dict(convert(tape._start), strict=False)
    optimizer = torch.optim.AdamW(
        [
            {"params": [p for p in parameters.values() if p.ndim > 1], "weight_decay": DECAY},
            {"params": [p for p in parameters.values() if p.ndim == 1], "weight_decay": 0.0},
        ],
        lr=LR,
        betas=(0.9, 0.95),
    )
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, WARMUP, STEPS)

    assert len(tape.seen) == STEPS
    for line, ours in zip(outcome.metrics, tape.seen, strict=True):
        tokens, labels = (
            torch.cat([b[key] for b in ours["batches"]]) for key in ("tokens", "labels")
        )
        loss = F.cross_entropy(model(tokens).logits.flatten(0, 1), labels.flatten())
        optimizer.zero_grad()
        loss.backward()
        for name, gradient in convert(ours["gradients"]).items():
            expected = parameters[name].grad
            assert (gradient - expected).norm() <= 1e-4 * expected.norm(), (line["step"], name)
        assert ours["norms"] == pytest.approx(
            {name: float(gradient.norm()) for name, gradient in ours["gradients"].items()}, rel=1e-5
        )
        norm = torch.nn.utils.clip_grad_norm_(parameters.values(), CLIP)
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert line["grad_norm"] == pytest.approx(norm.item(), rel=1e-5)
        assert line["lr"] == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
    for name, weight in convert(tape._end).items():
        torch.testing.assert_close(weight, parameters[name].detach(), rtol=0, atol=1e-4)
