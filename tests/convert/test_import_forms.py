"""The forms in which families' weights are published, added tokens, LoRA and sampling."""

import json

import peft
import pytest
import torch
import transformers
from family_models import FAMILIES, WITH_EXPERTS
from pretrained_models import (
    VOCABULARY,
    Batches,
    SkipUpdates,
    edit_config,
    load,
    recipe_for,
    save_model,
    tensors_in,
    their_loss,
)
from safetensors.torch import save_file
from support import Probe, fit, in_one_launch, same_weights

from megatron_bridge import InputError, export_checkpoint, generate_text
from megatron_bridge.convert.huggingface.reading import PretrainedWeights

pytestmark = pytest.mark.slow

UNTRAINED = {"train.train_iters": 1, "data.valid": None, "hooks.export.dtype": "fp32"}
SP = {"parallel.tp": 2, "parallel.sequence_parallel": True}
BLOCK = 5, 7


def exported_again(workspace, folder, *settings):
    (run,) = fit(recipe_for(workspace, folder, UNTRAINED, *settings), [SkipUpdates()])
    return run.result.directory / "export"


def as_deepseek_publishes(folder):
    """Rewrites the folder with FP8 blocks and an MTP layer. Returns the values that it means."""
    stored, meant = tensors_in(folder), tensors_in(folder)
    for name, weight in meant.items():
        if "_proj" in name:
            blocks = [-(-size // block) for size, block in zip(weight.shape, BLOCK, strict=True)]
            scales = stored[f"{name}_scale_inv"] = 0.01 * (1 + torch.rand(blocks))
            spread = torch.kron(scales, torch.ones(BLOCK))[: len(weight), : weight.size(1)]
            stored[name] = (weight / spread).to(torch.float8_e4m3fn)
            meant[name] = stored[name].float() * spread
    meant = {name: each.clone() for name, each in meant.items()}
    stored = {name: each.clone() for name, each in stored.items()}
    save_file(
        stored | {"model.layers.2.eh_proj.weight": torch.ones(2)}, folder / "model.safetensors"
    )
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": BLOCK})
    return meant


class CountsReads(Probe):
    def on_setup(self, event):
        read = self._read = PretrainedWeights._read

        def counting(weights, file, name, index):
            self._seen.append((values := read(weights, file, name, index)).numel())
            return values

        PretrainedWeights._read = counting

    def on_train_start(self, event):
        PretrainedWeights._read, self._read = self._read, None


def test_fp8_is_dequantised_and_a_rank_reads_only_its_share(workspace):
    folder = save_model(FAMILIES["deepseek_v3"], workspace.folder / "model")
    meant = as_deepseek_publishes(folder)
    layouts = {"tp": SP, "ep": {"parallel.ep": 2}, "zero3": {"parallel.shard": "parameters"}}
    jobs = {
        name: (recipe_for(workspace, folder, UNTRAINED, layout), [SkipUpdates(), CountsReads()])
        for name, layout in layouts.items()
    }
    ranks = in_one_launch(jobs, 2)
    for recipe, _ in jobs.values():
        assert same_weights(tensors_in(recipe.run_dir / "export"), meant)
    everything = sum(each.numel() for each in meant.values())
    experts = sum(each.numel() for name, each in meant.items() if ".experts." in name)
    reads = {name: [sum(rank[name].seen) for rank in ranks] for name in layouts}
    assert reads["ep"] == [everything - experts // 2] * 2
    assert sum(reads["zero3"]) == everything + 12  # both read the router's biases
    assert max(reads["tp"]) < 0.6 * everything


def test_what_import_does_with_fp8_and_mtp_is_announced(workspace, notices):
    as_deepseek_publishes(folder := save_model(FAMILIES["deepseek_v3"], workspace.folder / "model"))
    config = json.loads((exported_again(workspace, folder) / "config.json").read_text())
    assert ("quantization_config" in config, config["num_nextn_predict_layers"]) == (False, 0)
    assert "multi-token prediction (MTP) layer is not imported" in notices.text
    assert "FP8 weights are dequantised" in notices.text
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [4, 4]})
    with pytest.raises(InputError, match=r"weight_scale_inv is \(\d+, \d+\), not"):
        exported_again(workspace, folder)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_stacked_experts_are_read(workspace, name):
    usual = save_model(FAMILIES[name], workspace.folder / "usual")
    stacked = save_model(FAMILIES[name], workspace.folder / "stacked", save_original_format=False)
    assert any(key.endswith("experts.gate_up_proj") for key in tensors_in(stacked))
    assert same_weights(tensors_in(exported_again(workspace, stacked)), tensors_in(usual))


def test_the_text_model_of_a_multimodal_gemma_is_imported(workspace, notices):
    folder = save_model(FAMILIES["gemma3"], workspace.folder / "model")
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 32}
    text = load(folder)
    config = transformers.Gemma3Config(
        text_config=text.config, vision_config=vision | {"num_attention_heads": 1}
    )
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    tokens = torch.arange(20)[None]
    expected = text(tokens).logits.clone()
    for as_published in True, False:
        whole.save_pretrained(folder, save_original_format=as_published)
        assert torch.equal(load(exported_again(workspace, folder))(tokens).logits, expected)
    assert "the vision encoder is not imported" in notices.text


def test_added_tokens_grow_the_embedding(workspace, notices):
    folder = save_model("llama2", workspace.folder / "model")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens([f"<extra{n}>" for n in range(130 - len(tokenizer))])
    tokenizer.save_pretrained(grown := workspace.folder / "grown")
    added = {"data.tokenizer": str(grown)}
    before, after = tensors_in(folder), tensors_in(exported_again(workspace, folder, added))
    assert f"grows from {VOCABULARY} to 130 rows" in notices.text
    for name in "model.embed_tokens.weight", "lm_head.weight":
        rows = torch.cat([before[name], before[name].mean(0).expand(130 - VOCABULARY, -1)])
        torch.testing.assert_close(after[name], rows)
    layouts = {"tp": {"parallel.tp": 2}, "zero3": {"parallel.shard": "parameters"}}
    jobs = {
        name: (recipe_for(workspace, folder, UNTRAINED, added, layout), [SkipUpdates()])
        for name, layout in layouts.items()
    }
    in_one_launch(jobs, 2)
    assert all(same_weights(tensors_in(r.run_dir / "export"), after) for r, _ in jobs.values())
    asked = exported_again(workspace, folder, added, {"model.vocab_size": 136})
    assert load(asked).config.vocab_size == 136
    with pytest.raises(Exception, match="lose the added tokens"):
        exported_again(workspace, folder, added, {"hooks.lora": {}, "hooks.export.format": "peft"})


NEW = "gemma2", "gemma3", "olmo2", "smollm3", *WITH_EXPERTS[:-1]


@pytest.mark.parametrize("name", NEW)
def test_lora_trains_and_is_merged_and_sampled_from(workspace, name):
    base = save_model(FAMILIES[name], workspace.folder / "base")
    (run,) = fit(recipe_for(workspace, base, {"hooks.lora.rank": 2}), [batches := Batches()])
    merged = load(export_checkpoint(run.result.directory, workspace.folder / "merged"))
    expected = their_loss(merged, batches.seen, "valid")
    assert run.column("val/loss") == pytest.approx([expected], abs=1e-4)
    before, after = tensors_in(base), tensors_in(workspace.folder / "merged")
    changed = {key for key in before if not before[key].equal(after[key])}
    assert changed >= {
        key for key in before if "self_attn" in key and key.endswith(("proj.weight", "mqa.weight"))
    }
    assert not any("norm" in key or "correction_bias" in key for key in changed)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(base)
    prompt, unknown = tokenizer("the", return_tensors="pt").input_ids, [*range(len(tokenizer), 101)]
    greedy = merged.generate(prompt, max_new_tokens=8, do_sample=False, suppress_tokens=unknown)
    text = tokenizer.decode(greedy[0, prompt.size(1) :], skip_special_tokens=True)
    assert generate_text(run.result.directory, "the", max_tokens=8, temperature=0) == text


def test_an_adapter_of_latent_attention_loads_in_peft(workspace):
    base = save_model(FAMILIES["deepseek_v3"], workspace.folder / "base")
    lora = {"hooks.lora": {"rank": 2, "targets": ["*.self_attention.linear_*"]}}
    alone = fit(recipe_for(workspace, base, lora))[0]
    run = fit(recipe_for(workspace, base, lora, SP), nproc=2)[0]
    assert run.column("grad_norm") == pytest.approx(alone.column("grad_norm"), rel=1e-4)
    merged = load(export_checkpoint(run.result.directory, workspace.folder / "merged"))
    adapter = export_checkpoint(run.result.directory, workspace.folder / "adapter", format="peft")
    tokens = torch.arange(20)[None]
    adapted = peft.PeftModel.from_pretrained(load(base), adapter)
    torch.testing.assert_close(merged(tokens).logits, adapted(tokens).logits, atol=1e-4, rtol=0)
