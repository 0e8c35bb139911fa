"""ESM-2 against transformers, across layouts and resumes, and on its way in and out."""

import json

import huggingface_hub
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from pretrained_models import SkipUpdates, edit_config, recipe_for, tensors_in
from proteins import ESM2, fasta, proteins
from support import DP2, ONE_RANK, PP2, PP2_VPP2, TP2, Probe, fit, whole_weights

from megatron_bridge import InputError
from megatron_bridge.convert.export import export_checkpoint
from megatron_bridge.convert.generation import generate_text
from megatron_bridge.core.shapes import parameter_shapes
from megatron_bridge.data.tokenizers import ProteinTokenizer
from megatron_bridge.models.weight_map import WeightMap
from megatron_bridge.testing import Interrupt

pytestmark = pytest.mark.slow

PUBLISHED, PAD = "facebook/esm2_t6_8M_UR50D", 1


class Logits(Probe):
    """Keeps each batch of the last evaluation, with its logits."""

    def on_eval_start(self, event):
        self._seen.clear()

    def on_eval_batch_end(self, event):
        self._seen.append(
            ({k: v.tolist() for k, v in event.batch.items()}, event.logits().tolist())
        )


class Gradients(Probe):
    """Keeps the batches of a step, and then this rank's blocks of its gradients."""

    def on_loss_ready(self, event):
        self._seen.append({key: value.tolist() for key, value in event.batch.items()})

    def on_gradients_ready(self, event):
        event.run.parameters()  # their `main_grad` is corrected for a hook that asks for them
        self._seen.append(
            [
                (shard.name, shard.shape, offset, view.numpy().copy())
                for shard in event.run.engine.model.shards
                for offset, view in shard.views(shard.parameter.main_grad)
            ]
        )


def their_logits(model, batch):
    """Each document on its own, without padding, in the order of the batch's real tokens."""
    rows = zip(torch.tensor(batch["tokens"]), batch["document_lengths"], strict=True)
    documents = [d for row, lengths in rows for d in row.split(lengths) if len(d) and d[0] != PAD]
    return torch.cat([model(each[None]).logits[0] for each in documents])


def real(batch, values):
    return torch.tensor(values)[torch.tensor(batch["tokens"]) != PAD]


@torch.no_grad()
def largest_difference(model, seen):
    seen = [(batch, logits) for batch, logits in seen if max(batch["sample_ids"]) >= 0]
    assert any(32 in row for batch, _ in seen for row in batch["tokens"])
    return max((real(b, logits) - their_logits(model, b)).abs().max() for b, logits in seen)


def load(folder):
    model, report = transformers.EsmForMaskedLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return model


def data(workspace, longest=50):
    train, valid = fasta(proteins(40, longest)), fasta(proteins(7, longest, seed=1))
    return {
        "data.train": workspace.write("train.fasta", train),
        "data.valid": workspace.write("valid.fasta", valid),
    }


def save_random_model(folder, **fields):
    """Norms and biases are random too, or a wrong mapping of them would not show."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"intermediate_size": 48, "vocab_size": 33, "pad_token_id": PAD, "mask_token_id": 32}
    config = transformers.EsmConfig(**sizes, position_embedding_type="rotary", **fields)
    model = transformers.EsmForMaskedLM(config)
    for key, parameter in model.named_parameters():
        parameter.detach().normal_(float(parameter.ndim == 1 and key.endswith("weight")), 0.25)
    model.save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(ProteinTokenizer.tokens))
    transformers.EsmTokenizer(str(folder / "vocab.txt")).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("packing", [False, True])
def test_the_published_model_gives_transformers_logits_and_comes_back_unchanged(workspace, packing):
    try:
        weights = huggingface_hub.hf_hub_download(PUBLISHED, "model.safetensors")
    except Exception as error:
        pytest.skip(f"cannot download {PUBLISHED}: {error}")
    overrides = {"model.seq_length": 256, "data.packing": packing, "train.train_iters": 1}
    overrides |= {"train.global_batch_size": 2}
    recipe = recipe_for(workspace, PUBLISHED, data(workspace, 250), overrides)
    (outcome,) = fit(recipe, hooks=[SkipUpdates(), Logits()])
    difference = largest_difference(load(PUBLISHED), outcome.seen)
    print(f"largest difference of a logit: {difference:.1e}")
    assert difference < 1e-4
    out = export_checkpoint(recipe.run_dir, workspace.folder / "out")
    ours, theirs = tensors_in(out), tensors_in(type(out)(weights).parent)
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[key], theirs[key]) for key in theirs)
    assert largest_difference(load(out), outcome.seen) == difference
    text = "MKT AYJJXBUZO.-*"
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert tokenizer.encode(text) == [0, *ProteinTokenizer().encode([text])[0], 2]


@pytest.mark.engine
@pytest.mark.parametrize(
    ("layout", "fields", "smoothing"),
    [
        (ONE_RANK, {"token_dropout": True}, 0.0),
        # Smoothing takes the way that computes the logits again, and their mean.
        (TP2, {"token_dropout": False, "tie_word_embeddings": False}, 0.1),
        (PP2, {"token_dropout": True}, 0.0),
        ((2, {"parallel.cp": 2, "parallel.shard": "none"}), {"token_dropout": True}, 0.0),
    ],
)
def test_loss_and_gradients_are_transformers(workspace, layout, fields, smoothing):
    folder = save_random_model(workspace.folder / "model", **fields)
    overrides = {"model.seq_length": 32, "data.packing": True, "train.train_iters": 1}
    overrides |= {"loss.terms": {"cross_entropy": {"label_smoothing": smoothing}}}
    recipe = recipe_for(workspace, folder, data(workspace), overrides, layout[1])
    outcomes = fit(recipe, [Gradients()], nproc=layout[0])
    model, batches = load(folder), outcomes[-1].seen[:-1]
    logits = torch.cat([their_logits(model, batch) for batch in batches])
    labels, mask = (
        torch.cat([real(b, b[key]) for b in batches]) for key in ("labels", "loss_mask")
    )
    loss = F.cross_entropy(logits[mask > 0], labels[mask > 0], label_smoothing=smoothing)
    loss.backward()
    assert outcomes[0].column("loss") == pytest.approx([loss.item()], rel=1e-5)
    ours, compared = whole_weights([each.seen[-1] for each in outcomes]), set()
    assert {name: each.shape for name, each in ours.items()} == parameter_shapes(recipe.model, 33)
    for name, parts in WeightMap(recipe.model, 33).parts.items():
        for part in parts:
            theirs = model.get_parameter(part.name).grad
            torch.testing.assert_close(part.convert(ours[name]), theirs, rtol=1e-4, atol=1e-6)
            compared.add(part.name)
    assert compared == {name for name, each in model.named_parameters() if each.grad is not None}


def settings(workspace, streaming):
    files = data(workspace)
    source = {"path": str(files["data.train"]), "streaming": streaming}
    more = {"data.packing": streaming, "train.train_iters": 8, "hooks.evaluation": {"every": 4}}
    return ESM2 | files | more | {"data.train": source}


@pytest.fixture(scope="module")
def references(shared_workspace):
    """Padded from a file, and packed from a stream. Both go into a second epoch."""
    return {
        each: shared_workspace.fit(settings(shared_workspace, each), hooks=[Logits()])[0]
        for each in (False, True)
    }


@pytest.mark.engine
@pytest.mark.parametrize(
    ("layout", "streaming"), [(DP2, True), (TP2, False), (PP2, False), (PP2_VPP2, True)]
)
def test_a_run_that_moves_to_another_layout_stays_the_same(
    workspace, references, layout, streaming
):
    same = settings(workspace, streaming) | {"run_dir": workspace.folder / "moved"}
    workspace.fit(same, {"train.micro_batch_size": 1}, layout=layout, hooks=[Interrupt(at=6)])
    (outcome,) = workspace.fit(same)
    for name in "loss", "grad_norm", "val/loss":
        assert outcome.column(name) == pytest.approx(references[streaming].column(name), rel=1e-5)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_resumed_run_is_the_unbroken_one(workspace, references, streaming):
    same = settings(workspace, streaming) | {"run_dir": workspace.folder / "resumed"}
    workspace.fit(same, hooks=[Interrupt(at=3)])
    (outcome,) = workspace.fit(same, {"data.workers": 1})
    for name in "loss", "grad_norm", "val/loss":
        assert outcome.column(name) == references[streaming].column(name)


def test_every_evaluation_masks_alike(workspace):
    (outcome,) = workspace.fit(settings(workspace, False), hooks=[SkipUpdates()])
    first, second = outcome.column("val/loss")
    assert first == second


def test_a_model_from_scratch_exports_whole_and_imports_again(workspace, references):
    trained = references[True]
    out = export_checkpoint(trained.result.directory, workspace.folder / "out")
    assert largest_difference(load(out), trained.seen) < 1e-5
    assert not (out / "generation_config.json").exists()
    assert len(transformers.pipeline("fill-mask", str(out), device="cpu")("MK<mask>AY")) == 5
    recipe = recipe_for(workspace, out, data(workspace), {"model.seq_length": 32})
    fit(recipe, hooks=[SkipUpdates()])
    again = export_checkpoint(recipe.run_dir, workspace.folder / "again")
    assert (again / "model.safetensors").read_bytes() == (out / "model.safetensors").read_bytes()


def test_lora_exports_as_an_adapter(workspace):
    folder = save_random_model(workspace.folder / "model", token_dropout=True)
    recipe = recipe_for(workspace, folder, data(workspace), {"hooks.lora": {"rank": 2}})
    (outcome,) = fit(recipe, hooks=[Logits()])
    adapter = export_checkpoint(recipe.run_dir, workspace.folder / "adapter", format="peft")
    assert largest_difference(load(folder), outcome.seen) > 1e-2
    adapted = peft.PeftModel.from_pretrained(load(folder), adapter)
    assert largest_difference(adapted, outcome.seen) < 1e-4


def test_what_needs_a_decoder_is_refused(workspace, references):
    run_dir = references[False].result.directory
    with pytest.raises(InputError, match="cannot continue a text"):
        generate_text(run_dir, "MKT")
    with pytest.raises(InputError, match="GPTModel is no model of the family esm2"):
        export_checkpoint(run_dir, workspace.folder / "out", format="megatron")


def test_older_kinds_of_esm_are_refused(workspace):
    folder = save_random_model(workspace.folder / "model")
    edit_config(folder, emb_layer_norm_before=True)
    config = json.loads((folder / "config.json").read_text())
    del config["position_embedding_type"]
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"(?s)position_embedding_type.*emb_layer_norm_before"):
        recipe_for(workspace, folder)
