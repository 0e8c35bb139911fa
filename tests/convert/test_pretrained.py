"""Runs that start from transformers' models compute what those do, and give them back."""

import functools
import shutil

import pytest
import torch
from huggingface_hub import snapshot_download
from pretrained_models import (
    CONFIGS,
    VOCABULARY,
    Batches,
    SkipUpdates,
    load,
    recipe_for,
    save_model,
    tensors_in,
    their_loss,
)
from safetensors.torch import save_file
from support import (
    ONE_RANK,
    PP2,
    TP2,
    Probe,
    documents,
    fit,
    in_one_launch,
    json_lines,
    same_weights,
)

from megatron_bridge import InputError, Recipe, evaluate_checkpoint, export_checkpoint
from megatron_bridge.models import build
from megatron_bridge.testing import Interrupt

pytestmark = [pytest.mark.engine, pytest.mark.slow]

LAYOUTS = {"one rank": ONE_RANK, "pp2": PP2, "tp2": TP2}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {name: save_model(name, root / name, max_shard_size="20KB") for name in CONFIGS}


@pytest.fixture(scope="module")
def runs(shared_workspace, folders):
    @functools.cache
    def in_layout(layout):
        nproc, parallel = LAYOUTS[layout]

        def job(name, *overrides, hooks=()):
            recipe = recipe_for(shared_workspace, folders[name], parallel, *overrides)
            return recipe, [*hooks, Batches()]

        packed = shared_workspace.write("documents.jsonl", json_lines(documents(60)))
        untrained = {"hooks.export.dtype": "fp32", "train.train_iters": 1, "data.valid": None}
        bf16 = {"hooks.mixed_precision.dtype": "bf16"}
        jobs = {name: job(name, {"hooks.export": True}) for name in CONFIGS}
        jobs["packed"] = job("llama3", {"data.train": packed, "data.packing": True})
        for name in ("gpt2", "llama3") if nproc > 1 else CONFIGS:
            jobs[name, "untrained"] = job(name, untrained, bf16, hooks=[SkipUpdates()])
        return in_one_launch(jobs, nproc)[-1]  # the last rank is on the last stage

    return in_layout


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_loss_is_transformers_before_and_after_fine_tuning(runs, folders, layout, name):
    run = runs(layout)[name]
    before = their_loss(load(folders[name]), run.seen, "train")
    after = their_loss(load(run.result.directory / "export"), run.seen, "valid")
    print(f"difference of the loss: {abs(run.column('loss')[0] - before):.1e}")
    assert run.column("loss")[0] == pytest.approx(before, abs=1e-4)
    assert run.column("val/loss") == pytest.approx([after], abs=1e-4)
    for metric in ("loss", "grad_norm", "val/loss"):
        assert run.column(metric) == pytest.approx(runs("one rank")[name].column(metric), rel=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_packed_documents_get_scaled_positions(runs, folders, layout):
    run = runs(layout)["packed"]
    assert any(0 in row[1:] for kind, batch in run.seen if kind == "train" for row in batch[3])
    expected = their_loss(load(folders["llama3"]), run.seen, "train")
    assert run.column("loss")[0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_import_then_export_is_exact_even_through_bf16(runs, folders, layout):
    """With llama3 under tp2: grouped queries, scaled RoPE and a vocabulary that needs padding."""
    tokens = torch.arange(48)[None]  # longer than the sliding windows, which must survive
    for name in [name for name in CONFIGS if (name, "untrained") in runs(layout)]:
        out = runs(layout)[name, "untrained"].result.directory / "export"
        assert same_weights(tensors_in(out), tensors_in(folders[name]))
        exported, original = load(out), load(folders[name])
        assert type(exported) is type(original)
        assert len(exported.get_input_embeddings().weight) == VOCABULARY
        assert torch.equal(exported(tokens).logits, original(tokens).logits)


def rewritten(source, folder, change):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*.safetensors*"))
    save_file(change(tensors_in(source)), folder / "model.safetensors")
    return folder


class FirstWeights(Probe):
    def on_model_built(self, event):
        (weight,) = event.run.parameters("embedding.word_embeddings.weight").values()
        self._seen.append(weight.detach().clone())


def test_old_spellings_load_before_hooks_look_and_nothing_is_drawn(workspace, folders, monkeypatch):
    def as_of_old(tensors):
        old = {key.removeprefix("transformer."): value for key, value in tensors.items()}
        extra = {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "h.0.attn.masked_bias": torch.tensor(1.0)}
        return old | extra | {"lm_head.weight": old["wte.weight"].clone()}

    monkeypatch.delattr(build, "initialise")
    folder = rewritten(folders["gpt2"], workspace.folder / "old", as_of_old)
    (run,) = fit(recipe_for(workspace, folder), hooks=[FirstWeights()])
    assert torch.equal(run.seen[0][:VOCABULARY], tensors_in(folder)["wte.weight"])
    assert not run.seen[0][VOCABULARY:].any()


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {k: v for k, v in t.items() if k != NORM}, f"missing: {NORM}"),
        (lambda t: t | {"score.weight": torch.ones(2)}, "unexpected: score.weight"),
        (lambda t: t | {NORM: torch.ones(64)}, rf"{NORM} is \(64,\), not \(32,\)"),
        (lambda t: t | {NORM: t[NORM].to(torch.int8)}, f"quantised: {NORM}"),
        (lambda t: t | {"lm_head.weight": torch.ones(VOCABULARY, 32)}, "but they differ"),
    ],
)
def test_tensors_that_do_not_fit_are_named(workspace, folders, change, message):
    recipe = recipe_for(workspace, rewritten(folders["llama3"], workspace.folder / "odd", change))
    with pytest.raises(InputError, match=message):
        fit(recipe)
    assert not recipe.run_dir.exists()


def test_a_stored_run_needs_only_the_tokenizer(workspace, folders, runs):
    folder = shutil.copytree(folders["qwen3"], workspace.folder / "base")
    recipe = recipe_for(workspace, folder)
    fit(recipe, hooks=[Interrupt(at=1)])
    for path in [*folder.glob("model*"), folder / "config.json"]:
        path.unlink()
    stored = functools.partial(Recipe.load, recipe.run_dir / "recipe.yaml")
    (run,) = fit(stored())
    assert run.column("loss") == runs("one rank")["qwen3"].column("loss")
    measured = evaluate_checkpoint(recipe.run_dir)["val/loss"]
    assert measured == pytest.approx(run.column("val/loss")[-1])
    load(export_checkpoint(recipe.run_dir, workspace.folder / "out"))
    fit(stored({"run_dir": workspace.folder / "branch", "init_from": recipe.run_dir}))
    fit(stored({"run_dir": workspace.folder / "scratch", "model.load_weights": False}))
    with pytest.raises(InputError, match=r"has no model\.safetensors\. Pickles"):
        fit(stored({"run_dir": workspace.folder / "again"}))


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_published_models_give_transformers_loss(workspace, name):
    try:
        folder = snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except Exception as error:
        pytest.skip(f"cannot download {name}: {error}")
    one_row = {"train": {"train_iters": 1, "global_batch_size": 1, "micro_batch_size": 1}}
    settings = one_row | {"model.seq_length": 32, "data.valid": None, "hooks.checkpoint": False}
    model = load(folder)
    for nproc, parallel in (ONE_RANK, PP2):
        recipe = recipe_for(workspace, name, settings, parallel)
        run = fit(recipe, [SkipUpdates(), Batches()], nproc=nproc)[-1]
        expected = their_loss(model, run.seen, "train")
        print(f"difference of the loss: {abs(run.column('loss')[0] - expected):.1e}")
        assert run.column("loss") == pytest.approx([expected], abs=1e-4)
        assert expected < 6
