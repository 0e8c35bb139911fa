"""What `model.pretrained` makes of a config.json."""

import json

import pytest
import torch
from safetensors.torch import save_file
from support import command

from megatron_bridge import InputError, Recipe, RecipeError
from megatron_bridge.families.hf_config import FREQUENCIES, with_frequencies

LLAMA = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "head_dim": 8,
    "max_position_embeddings": 131072,
    "rope_theta": 500000,
    "rope_scaling": {"type": "llama3", "factor": 32.0},
    "torch_dtype": "bfloat16",
}
RECIPE = """
run_dir: run
model: {pretrained: base}
data: {train: train.txt}
train: {train_iters: 1, global_batch_size: 1, micro_batch_size: 1}
"""


@pytest.fixture
def read(workspace):
    def read(config, *overrides):
        workspace.write("base/config.json", json.dumps(config))
        return Recipe.load(workspace.write("fine-tune.yaml", RECIPE), overrides)

    return read


def test_it_gives_sizes_a_length_and_the_tokenizer(read, workspace):
    recipe = read(LLAMA, "model.num_layers=2", "model.hidden_size=null")
    model = recipe.model
    assert (model.family, model.hidden_size, model.seq_length) == ("llama", 32, 2048)
    assert (model.rotary_base, model.rope_scaling.factor, model.tie_embeddings) == (5e5, 32, False)
    assert recipe.data.tokenizer == model.pretrained == str(workspace.folder / "base")
    assert read(LLAMA, "data.tokenizer=bytes").data.tokenizer == "bytes"
    assert read({"model_type": "gpt2"}).model.seq_length == 1024
    assert (
        read(
            LLAMA | {"model_type": "mistral", "num_key_value_heads": 2, "sliding_window": 9}
        ).model.seq_length
        == 9
    )
    (workspace.folder / "base/config.json").unlink()
    assert Recipe.load(workspace.write("stored.yaml", recipe.to_yaml())) == recipe


def test_without_the_weights_any_size_may_change(read):
    changes = "model.load_weights=false", "model.hidden_size=64", "model.rope_scaling=null"
    recipe = read(LLAMA, *changes)
    assert (recipe.model.head_size, recipe.model.rope_scaling) == (16, None)
    assert Recipe.from_dict(recipe.to_dict()) == recipe


def test_from_scratch_what_is_inherited_yields_to_the_recipe(read):
    fresh = "model.load_weights=false"
    assert not read({"model_type": "gpt2"}, fresh, "model.family=llama").model.has_mlp_bias
    assert read(LLAMA, fresh, "model.family=gpt", "model.rope_scaling=null").model.has_mlp_bias
    qwen = LLAMA | {"model_type": "qwen2", "num_key_value_heads": 2, "use_sliding_window": True}
    assert read(qwen).model.window_of(1) is None
    assert read(qwen, fresh, "model.sliding_window=8").model.window_of(1) == 8
    deeper = read(qwen | {"max_window_layers": 1}, fresh, "model.num_layers=4").model
    assert [deeper.window_of(n) for n in range(4)] == [None, 4096, 4096, 4096]
    assert (
        read({"model_type": "gemma3_text"}, fresh, "model.sliding_window=null").model.rope_of(0)[0]
        == 1e6
    )


@pytest.mark.parametrize(
    ("fields", "overrides", "message"),
    [
        ({}, ["model.hidden_size=64"], "hidden_size is 64, but .*base has 32"),
        ({}, ["model.qk_layernorm=true"], "qk_layernorm is True, but"),
        ({}, ["model.pretrained=./nowhere"], "there is no folder"),
        ({}, ["model.pretrained_revision=main"], "Remove pretrained_revision"),
        ({"model_type": "phi3"}, ["model.family=llama"], "set model.family=transformers"),
        ({}, ["model.softmax_scale=0.5"], "softmax_scale is 0.5, but"),
        ({}, ["model.multi_latent_attention={}"], "multi_latent_attention is set, but"),
        (
            {"model_type": "mistral", "num_key_value_heads": 2},
            ["model.window_rotary_base=5"],
            "window_rotary_base is 5.0, but",
        ),
        ({}, ["model.vocab_size=9"], "vocab_size is 9, but"),
        ({"hidden_act": "gelu"}, [], 'hidden_act: "gelu", and only "silu"'),
        ({"model_type": "qwen2", "mlp_bias": True}, [], "mlp_bias: true"),
        ({"logit_softcapping": 30}, [], "the field logit_softcapping"),
        ({"auto_map": {"AutoModel": "code.Model"}}, [], "auto_map"),
        ({"quantization_config": {"bits": 4}}, [], "it is quantised"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 4}}, [], "rope_type dynamic"),
        ({"rope_scaling": {"partial_rotary_factor": 0.5}}, [], "partial_rotary_factor: 0.5"),
        ({"hidden_size": "wide"}, [], "hidden_size"),
        ({"model_type": "qwen2", "layer_types": ["chunked"] * 2}, [], "layer type chunked"),
        (
            {"model_type": "qwen3_moe", "decoder_sparse_step": 0},
            [],
            "has decoder_sparse_step: 0, which",
        ),
    ],
)
def test_refusals_name_the_cause(read, fields, overrides, message):
    with pytest.raises(RecipeError, match=message):
        read(LLAMA | fields, *overrides)


def test_learned_positions_bound_the_sequence(read):
    with pytest.raises(RecipeError, match="learned positions"):
        read({"model_type": "gpt2"}, "model.seq_length=1025")


def test_a_refusal_does_not_wait_for_torch(read, workspace):
    read(LLAMA)
    arguments = "train", workspace.folder / "fine-tune.yaml", "model.num_layers=3"
    result = command(*arguments, python=["-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 2
    assert not imported & {"torch", "transformers", "numpy"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rotary_frequencies_are_read_from_the_weights(tmp_path, dtype):
    stored, path = torch.tensor([1, 0.3, 0.01], dtype=dtype), tmp_path / "model.safetensors"
    save_file({"a.weight": torch.ones(5), "z.inv_freq": stored}, path)
    config = with_frequencies({"model_type": "esm"}, str(tmp_path), None)
    assert config[FREQUENCIES] == stored.tolist()
    cut, pointer = path.read_bytes()[:-2], b"version https://git-lfs.github.com/spec/v1"
    misshapen = [len(each).to_bytes(8, "little") + each for each in (b"[]", b'{"z.inv_freq": 3}')]
    for damaged in (cut, pointer, b"", *misshapen):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"cannot read .*git lfs pull"):
            with_frequencies({"model_type": "esm"}, str(tmp_path), None)
