"""A causal language model without a family trains as transformers' own module."""

import json

import peft
import pytest
import torch
from family_models import TOLERANCE, YARN, gaps_to_transformers, one_step, packed
from pretrained_models import GROUPED, SIZES, edit_config, load, recipe_for, save_model, tensors_in
from support import assert_same_metrics, command, fit, in_one_launch, read_tensors, same_weights
from transformers import PreTrainedTokenizerFast

from megatron_bridge import InputError, evaluate_checkpoint, export_checkpoint, generate_text
from megatron_bridge.models.transformers_module import training_config
from megatron_bridge.testing import Interrupt

pytestmark = pytest.mark.slow

MODELS = {
    # Attention sinks, YaRN, windows, and experts with biases.
    "gpt_oss": (
        "gpt_oss",
        GROUPED
        | {"head_dim": 8, "sliding_window": 5, "rope_parameters": YARN}
        | {"num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    # Attention and the MLP side by side, and RoPE on a part of each head.
    "gpt_neox": ("gpt_neox", SIZES | {"intermediate_size": 48, "hidden_dropout": 0.3}),
    # Tied embeddings, scaled logits, and a LayerNorm without a bias.
    "cohere": ("cohere", GROUPED | {"pad_token_id": None}),
}
MAMBA = "mamba", {"vocab_size": 101, "hidden_size": 16, "num_hidden_layers": 2, "state_size": 4}
EXPORTED = {"hooks.export.dtype": "fp32"}
ZERO3 = {"parallel.shard": "parameters"}
SHARDS = "none", "optimizer", "gradients", "parameters"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {name: save_model(MODELS[name], root / name) for name in MODELS}


@pytest.fixture(scope="module")
def runs(shared_workspace, folders):
    """The recipe and every rank's outcome."""
    documents, found = packed(shared_workspace), {}

    def trained(name, *settings):
        return recipe_for(shared_workspace, folders[name], *settings), []

    lora = {"hooks.lora.rank": 2, "model.recompute_granularity": "full"}
    fresh = {"model.load_weights": False, "model.options.num_hidden_layers": 1}
    for nproc, layout in (1, {}), (2, ZERO3):
        jobs = {}
        for name, folder in folders.items():
            jobs[name, "plain"] = one_step(shared_workspace, folder, layout, EXPORTED)
            jobs[name, "packed"] = one_step(shared_workspace, folder, layout, documents)
        jobs["gpt_neox", "lora"] = trained("gpt_neox", layout, lora)
        jobs["cohere", "from scratch"] = trained("cohere", layout, fresh)
        for shard in SHARDS if nproc > 1 else SHARDS[:1]:
            jobs["cohere", shard] = trained("cohere", {"parallel.shard": shard})
        ranks = in_one_launch(jobs, nproc)
        found |= {(*case, nproc): (jobs[case][0], [rank[case] for rank in ranks]) for case in jobs}
    return found


@pytest.mark.engine
@pytest.mark.parametrize("nproc", [1, 2], ids=["one rank", "zero3"])
@pytest.mark.parametrize("name", MODELS)
def test_the_loss_the_gradients_and_the_export_are_transformers(runs, folders, name, nproc):
    for data in "plain", "packed":
        gaps = gaps_to_transformers(folders[name], *runs[name, data, nproc])
        print(f"gaps: loss {gaps['loss']:.1e}, largest {max(gaps.values()):.1e}")
        assert {key: gap for key, gap in gaps.items() if not gap < TOLERANCE} == {}
    out = runs[name, "plain", nproc][0].run_dir / "export"
    assert same_weights(tensors_in(out), tensors_in(folders[name]))
    tokens = torch.arange(48)[None]
    assert torch.equal(load(out)(tokens).logits, load(folders[name])(tokens).logits)


def test_every_shard_level_gives_the_same_run(runs):
    for shard in SHARDS:
        assert_same_metrics(runs["cohere", shard, 2][1][0], runs["cohere", "none", 1][1][0])
    for case in ("gpt_neox", "lora"), ("cohere", "from scratch"):
        assert_same_metrics(runs[*case, 2][1][0], runs[*case, 1][1][0])


def test_a_run_resumes_under_zero3_and_is_evaluated(shared_workspace, folders, runs):
    fit(recipe := recipe_for(shared_workspace, folders["cohere"]), [Interrupt(at=1)])
    again = recipe_for(shared_workspace, folders["cohere"], ZERO3, {"run_dir": recipe.run_dir})
    resumed = fit(again, nproc=2)[0]
    assert_same_metrics(resumed, runs["cohere", "none", 1][1][0])
    measured = evaluate_checkpoint(recipe.run_dir)["val/loss"]
    assert measured == pytest.approx(resumed.column("val/loss")[-1], rel=1e-5)


def test_lora_is_merged_written_for_peft_and_sampled_from(workspace, folders, runs):
    run_dir, base = runs["gpt_neox", "lora", 2][0].run_dir, folders["gpt_neox"]
    merged = load(export_checkpoint(run_dir, workspace.folder / "merged"))
    adapter = export_checkpoint(run_dir, workspace.folder / "adapter", format="peft")
    tokens = torch.arange(20)[None]
    adapted = peft.PeftModel.from_pretrained(load(base), adapter)(tokens).logits
    torch.testing.assert_close(merged(tokens).logits, adapted, atol=1e-4, rtol=0)
    assert not torch.allclose(adapted, load(base)(tokens).logits, atol=1e-2)
    assert merged.config.hidden_dropout == 0.3  # which the run did not use
    tokenizer = PreTrainedTokenizerFast.from_pretrained(base)
    prompt = tokenizer("the", return_tensors="pt").input_ids
    unknown = list(range(len(tokenizer), 101))
    greedy = merged.generate(prompt, max_new_tokens=6, do_sample=False, suppress_tokens=unknown)
    expected = tokenizer.decode(greedy[0, prompt.size(1) :])
    assert generate_text(run_dir, "the", max_tokens=6, temperature=0) == expected


def test_the_summary_says_what_it_lacks_and_added_tokens_grow_it(workspace, folders, capsys):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folders["gpt_neox"])
    tokenizer.add_tokens([f"<extra{n}>" for n in range(104 - len(tokenizer))])
    tokenizer.save_pretrained(workspace.folder / "grown")
    settings = {
        "data.tokenizer": str(workspace.folder / "grown"),
        "optimizer.lr": 0,
        "hooks.console": True,
    } | EXPORTED
    fit(recipe := recipe_for(workspace, folders["gpt_neox"], settings))
    assert "no tensor or pipeline parallelism" in capsys.readouterr().out
    before, after = (
        load(each).get_input_embeddings().weight
        for each in (folders["gpt_neox"], recipe.run_dir / "export")
    )
    torch.testing.assert_close(after, torch.cat([before, before.mean(0).expand(3, -1)]))


def test_packing_is_refused_where_documents_would_mix_and_so_is_an_encoder(workspace):
    mamba = save_model(MAMBA, workspace.folder / "mamba")
    with pytest.raises(InputError, match="cannot keep the documents of a row apart"):
        fit(recipe_for(workspace, mamba, packed(workspace)))
    with pytest.raises(InputError, match=r"model\.dropout: the config of .* has none"):
        fit(recipe_for(workspace, mamba, {"model.dropout": 0.1}))
    recipe, hooks = one_step(workspace, mamba)
    assert max(gaps_to_transformers(mamba, recipe, fit(recipe, hooks)).values()) < TOLERANCE
    bert = save_model(("bert", SIZES | {"intermediate_size": 8}), workspace.folder / "bert")
    with pytest.raises(InputError, match="attend to later ones"):
        fit(recipe_for(workspace, bert))


@pytest.mark.parametrize(
    ("fields", "settings", "message"),
    [
        ({}, {"parallel.tp": 2}, "parallel.tp: .* only data-parallel"),
        ({}, {"model.num_layers": 1}, r"model\.num_layers: .* set model\.options\.FIELD"),
        ({}, {"model.options.num_hiden_layers": 1}, "Did you mean num_hidden_layers"),
        ({}, {"model.options.num_hidden_layers": 3}, "missing: model.layers.2"),
        ({}, {"model.vocab_size": 99}, "vocab_size is 99, but"),
        ({}, {"hooks.export.format": "megatron"}, "GPTModel is no model of the family"),
        ({}, {"model.options.auto_map": {"AutoConfig": "own.Config"}}, "config has no auto_map"),
        ({}, {"model.options.hidden_size": 64}, "set model.load_weights=false"),
        (
            {"model_type": "opt", "rope_parameters": None},
            {"model.seq_length": 65},
            r"model\.seq_length: 65 is more than",
        ),
        ({"model_type": "t5"}, {}, "no causal language model"),
        ({"model_type": "unheard_of"}, {}, "does not know. Upgrade it"),
        ({"hidden_size": "wide"}, {}, "transformers cannot build"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, {}, "it is quantised"),
        ({"attn_implementation": "someone/kernel"}, {}, "asks for code from the hub"),
    ],
)
def test_refusals_say_what_to_change(workspace, fields, settings, message):
    edit_config(folder := save_model(MODELS["cohere"], workspace.folder / "model"), **fields)
    with pytest.raises(Exception, match=message) as raised:
        fit(recipe_for(workspace, folder, settings))
    assert isinstance(raised.value, InputError) or isinstance(raised.value.__cause__, InputError)


def test_the_recipes_dropout_replaces_a_rate_that_is_written_as_a_whole_number(workspace):
    edit_config(
        folder := save_model(MODELS["cohere"], workspace.folder / "model"), attention_dropout=0
    )
    settings = recipe_for(workspace, folder, {"model.dropout": 0.5}).model
    assert training_config(settings, 101).attention_dropout == 0.5


@pytest.mark.parametrize(
    "model", [MAMBA, ("phimoe", GROUPED | {"num_local_experts": 4})], ids=["mamba", "phimoe"]
)
def test_lora_adapts_by_default_only_the_linear_layers_that_can_learn(workspace, model):
    """Mamba reads one layer's weight without calling it, and PhiMoE's router returns a tuple."""
    folder = save_model(model, workspace.folder / "model")
    (run,) = fit(recipe_for(workspace, folder, {"hooks.lora.rank": 2}))
    adapters = {
        k: v for k, v in read_tensors(run.checkpoint(), "weights/").items() if "lora_b" in k
    }
    assert len(adapters) >= 6
    assert all(each.any() for each in adapters.values())


OWN_CODE = """
import pathlib
from transformers import CohereConfig, CohereForCausalLM

pathlib.Path({mark!r}).touch()

class OwnConfig(CohereConfig):
    model_type = "own_type"

class OwnModel(CohereForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_with_the_flag(workspace, monkeypatch):
    folder, mark = (
        save_model(MODELS["cohere"], workspace.folder / "model"),
        workspace.folder / "ran",
    )
    (folder / "own.py").write_text(OWN_CODE.format(mark=str(mark)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_config(folder, auto_map=classes)
    fit(recipe_for(workspace, folder))  # transformers has code for this type itself
    edit_config(folder, model_type="own_type")
    run_dir, file = recipe_for(workspace, folder).run_dir, workspace.folder / "fine-tune.yaml"
    out = workspace.folder / "out"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(out) + "-code")
    for arguments in ("check", file), ("train", file):
        result = command(*arguments)
        assert (result.returncode, "--trust-code" in result.stderr) == (2, True)
    assert not mark.exists()
    assert command("train", file, "--trust-code").returncode == 0
    mark.unlink()
    uses = [
        lambda **trust: evaluate_checkpoint(run_dir, **trust),
        lambda **trust: generate_text(run_dir, "the", max_tokens=1, **trust),
        lambda **trust: export_checkpoint(run_dir, out, **trust),
    ]
    for use in uses:
        with pytest.raises(InputError, match="--trust-code"):
            use()
    assert not mark.exists()
    for use in uses:
        use(trust_code=True)
    assert json.loads((out / "config.json").read_text())["model_type"] == "own_type"
    assert (out / "own.py").exists()
