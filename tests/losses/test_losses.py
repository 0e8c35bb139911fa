"""Composed losses, against torch's own formulas over transformers' logits."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import DP2, PP2_VPP2, TP2, Probe, documents, fit, json_lines

from megatron_bridge import InputError, Progress, RecipeError, Trainer, evaluate_checkpoint
from megatron_bridge.losses import CrossEntropy, Distillation, Loss, Schedule, Term, ZLoss
from megatron_bridge.losses.terms import weights_at
from megatron_bridge.testing import Interrupt


class HiddenNorm(Term):
    power: int = 2

    def per_token(self, predictions):
        return predictions.outputs["hidden"].abs().pow(self.power).mean(-1)


@pytest.fixture(scope="module")
def teacher(shared_workspace):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=257, num_hidden_layers=1, initializer_range=0.5, **sizes
    )
    model = transformers.LlamaForCausalLM(config).eval()
    model.save_pretrained(shared_workspace.folder / "teacher")
    return model


@pytest.fixture(scope="module")
def composed(shared_workspace, teacher):
    loss = (
        CrossEntropy(label_smoothing=0.1)
        + 0.01 * ZLoss()
        + Schedule(linear={0: 0.5, 32: 2}, unit="samples")
        * Distillation(teacher=shared_workspace.folder / "teacher", temperature=2)
        + 0.1 * HiddenNorm().named("hidden")
    )
    path = shared_workspace.write("a.jsonl", json_lines(documents(200)))
    data = {"train": path, "split": [9, 1], "packing": True}
    return {"loss": loss, "data": data, "model.init_method_std": 0.1, "optimizer.lr": 3e-4}


class ByFormula(Probe):
    """Each term's sum, from all the logits; and whether the gradient is the formula's too."""

    teacher: object

    def on_loss_computed(self, event):
        batch, logits, weight = event.batch, event.logits(), 0.5 + 1.5 * (event.step - 1) / 4
        with torch.no_grad():
            rows = zip(batch.tokens, batch.document_lengths.tolist(), strict=True)
            pieces = [piece for row, lengths in rows for piece in row.split(lengths) if len(piece)]
            taught = torch.cat([self.teacher(piece[None]).logits[0] for piece in pieces])
        soft = [(each.reshape(logits.shape) / 2).log_softmax(-1) for each in (logits, taught)]
        terms = {
            "cross_entropy": F.cross_entropy(
                logits.mT, batch.labels, label_smoothing=0.1, reduction="none"
            ),
            "z_loss": logits.exp().sum(-1).log() ** 2,
            "distillation": 4 * F.kl_div(*soft, log_target=True, reduction="none").sum(-1),
            "hidden": event.outputs["hidden"].square().mean(-1),
        }
        total = sum(
            w * each for w, each in zip((1, 0.01, weight, 0.1), terms.values(), strict=True)
        )
        weights = list(event.run.parameters("*final_layernorm*").values())
        weights += event.run.parameters("embedding.*").values()
        ours, theirs = (
            torch.autograd.grad(each.sum(), weights, retain_graph=True)
            for each in (event.token_losses, total)
        )
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
        sums = {f"loss/{name}": each for name, each in terms.items()} | {"loss": total, "count": 1}
        self._seen.append(
            (event.step, {k: (v * batch.loss_mask).sum().item() for k, v in sums.items()})
        )


def test_each_term_is_its_formula_and_is_logged_with_its_weight(
    shared_workspace, composed, teacher
):
    (outcome,) = shared_workspace.fit(composed, hooks=[ByFormula(teacher=teacher)])
    for line in outcome.metrics:
        parts = [sums for step, sums in outcome.seen if step == line["step"]]
        totals = {name: sum(part[name] for part in parts) for name in parts[0]}
        count = totals.pop("count")
        assert {name: line[name] for name in totals} == pytest.approx(
            {name: total / count for name, total in totals.items()}, rel=1e-5
        )
    assert outcome.column("loss_weight/distillation") == [0.5, 0.875, 1.25, 1.625]
    names = ("cross_entropy", "z_loss", "distillation", "hidden")
    weighted = sum(line[f"val/loss_weight/{name}"] * line[f"val/loss/{name}"] for name in names)
    assert line["val/loss"] == pytest.approx(weighted, rel=1e-6)


@pytest.mark.slow
@pytest.mark.engine
def test_a_composed_loss_does_not_depend_on_the_layout_or_on_a_resume(shared_workspace, composed):
    (expected,) = shared_workspace.fit(composed)
    carried = composed | {
        "run_dir": shared_workspace.folder / "carried",
        "train.micro_batch_size": 1,
    }
    for stop, layout in [(2, TP2), (3, PP2_VPP2), (4, DP2)]:
        outcomes = shared_workspace.fit(carried, layout=layout, hooks=[Interrupt(at=stop)])
    for line, expected_line in zip(outcomes[0].history, expected.history, strict=True):
        assert line == pytest.approx(expected_line, rel=1e-4)


def test_a_loss_from_python_is_that_of_the_recipe_and_is_stored_in_it(workspace):
    written = {"loss.terms.z_loss.weight": 3, "loss.normalize_weights": True}
    (outcome,) = workspace.fit(written)
    given = (CrossEntropy() + 3 * ZLoss()).with_options(normalize_weights=True)
    result = Trainer(workspace.recipe(), loss=given).fit()
    assert result.metrics["loss"] == outcome.result.metrics["loss"]
    assert (result.metrics["loss_weight/cross_entropy"], result.metrics["loss_weight/z_loss"]) == (
        0.25,
        0.75,
    )
    stored = type(workspace.recipe()).load(
        result.directory / "recipe.yaml", {"run_dir": workspace.folder / "again"}
    )
    assert fit(stored)[0].history == outcome.history


def test_a_loss_that_has_no_name_to_import_is_asked_for_and_never_replaced(workspace):
    class Local(ZLoss):
        pass

    result = Trainer(workspace.recipe({"data.split": [99, 1]}), loss=Local()).fit()
    with pytest.raises(InputError, match=r"loss.terms.local: it was given in Python"):
        evaluate_checkpoint(result.directory)
    assert (
        evaluate_checkpoint(result.directory, loss=Local())["val/loss"]
        == result.metrics["val/loss"]
    )


def progress(step):
    sizes = {"epoch_size": 1, "total_steps": 1, "total_samples": 1}
    return Progress(step=step, samples=10 * step, tokens=100 * step, **sizes)


@pytest.mark.parametrize(
    ("schedule", "weights"),
    [
        ({"linear": {1: 1, 5: 3}}, [1, 1, 1.5, 3, 3]),
        ({"cosine": {10: 1, 50: 3}, "unit": "samples"}, [1, 1, 2 - math.sqrt(0.5), 3, 3]),
        ({"piecewise": {0: 4, 200: 2, "0.9k": 0}, "unit": "tokens"}, [4, 4, 2, 2, 0]),
    ],
)
def test_a_weight_follows_its_schedule(schedule, weights):
    loss = sum([0.5 * (ZLoss(weight=schedule) * 2), ZLoss()])
    found = [weights_at(loss, progress(step)) for step in (0, 1, 2, 5, 9)]
    assert found == [{"z_loss": pytest.approx(weight), "z_loss_2": 1} for weight in weights]


class Scalar(Term):
    def per_token(self, predictions):
        return predictions.cross_entropy().mean()


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (
            {"terms": {"zloss": {}}},
            "loss.terms.zloss: no term is called zloss. Did you mean z_loss",
        ),
        ({"terms": {"cross_entropy": {"smoothing": 1}}}, "Did you mean label_smoothing"),
        ({"terms": {"z_loss": {"weight": {0: 1}}}}, "z_loss.weight: say what happens between"),
        ({"terms": {"z_loss": {"weight": {"liner": {0: 1}}}}}, "Did you mean linear"),
        ({"terms": {f"{__name__}:Scalar": {}}}, "no term is called"),
        ({"terms": {"cross_entropy": False}}, "loss.terms: there are none"),
        (
            {"terms": {"distillation": {"teacher": "/nowhere"}}},
            "distillation: cannot load the teac",
        ),
        ({"terms": {"l1": {}}}, "the loss 'l1': there is no 'targets' in the batch"),
        (Scalar(), "A scalar would depend on the micro-batch size"),
        ((0 * ZLoss()).named("z").with_options(normalize_weights=True), "cannot be normalised"),
    ],
)
def test_a_loss_that_cannot_be_says_what_to_change(workspace, loss, message):
    with pytest.raises(InputError, match=message):
        workspace.fit({"loss": loss})


def test_options_of_a_sum_are_checked():
    with pytest.raises(RecipeError, match="dtype_policy: expected 'strict'"):
        Loss(terms={"z": ZLoss()}).with_options(dtype_policy="exact")
