"""Reads a pretrained model's config.json and RoPE frequencies as `model` keys, without torch."""

import json
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from megatron_bridge.errors import InputError, refuse
from megatron_bridge.families import ARCHITECTURES, Architecture
from megatron_bridge.storage.hub import Repository

WINDOW_LAYERS = ("use_sliding_window", "max_window_layers", "layer_types")
FREQUENCIES = "_inv_freq"

_ORIGIN = "_origin"
_STRUCT_CODES = {"F64": "d", "F32": "f", "F16": "e", "BF16": "H"}
_ROPE_FIELDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
_ONLY: dict[str, tuple[Any, ...]] = {
    "add_cross_attention": (False,),
    "auto_map": (None, {}),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "pruned_heads": ({}, None),
}
# Bookkeeping, options of a call, and the defaults for generation that old versions stored here.
_IRRELEVANT = """
    architectures dtype torch_dtype transformers_version transformers.js_config unsloth_fixed
    unsloth_version tokenizer_class bos_token_id eos_token_id pad_token_id sep_token_id
    decoder_start_token_id id2label label2id num_labels problem_type finetuning_task prefix
    task_specific_params use_cache output_attentions output_hidden_states output_past return_dict
    torchscript use_bfloat16 tf_legacy_loss gradient_checkpointing chunk_size_feed_forward
    attn_implementation is_decoder tie_encoder_decoder cross_attention_hidden_size max_length
    min_length do_sample early_stopping num_beams num_beam_groups diversity_penalty temperature
    top_k top_p typical_p repetition_penalty length_penalty no_repeat_ngram_size bad_words_ids
    encoder_no_repeat_ngram_size num_return_sequences output_scores return_dict_in_generate
    forced_bos_token_id forced_eos_token_id remove_invalid_values suppress_tokens
    begin_suppress_tokens exponential_decay_length_penalty
"""


def read_config(
    name: str, revision: str | None, stored: object
) -> tuple[dict[str, Any], str | None]:
    """The fields of config.json that matter, and the hub's commit.

    `stored` is what an earlier call returned. If that was for this model, nothing is read.
    """
    if isinstance(stored, dict) and stored.get(_ORIGIN) == _origin(name, revision):
        return stored, revision
    config, commit = Repository(name, revision).config()
    architecture = architecture_of(config)
    config = _with_plain_rope(config) if "rope_scaling" in architecture.fields else config
    kept = ["model_type", *architecture.fields]
    if architecture.chooses_window_layers:
        kept += WINDOW_LAYERS
    others = {field: value for field, value in config.items() if field not in kept}
    problems = [*_field_problems(others, architecture), *_rope_problems(config.get("rope_scaling"))]
    refuse([f"{name}: {problem}" for problem in problems])
    relevant = {field: config[field] for field in kept if field in config}
    return {_ORIGIN: _origin(name, commit), **relevant}, commit


def with_frequencies(config: dict[str, Any], name: str, commit: str | None) -> dict[str, Any]:
    """Add the RoPE frequencies from the weight files, for a type that stores them there.

    ESM-2 was trained with its frequencies rounded to fp16, and transformers uses the stored ones.
    """
    if architecture_of(config).frequencies is None or FREQUENCIES in config:
        return config
    for path in Repository(name, commit).weight_files():
        if frequencies := _read_frequencies(path):
            return config | {FREQUENCIES: frequencies}
    return config | {FREQUENCIES: None}


def architecture_of(config: Mapping[str, Any]) -> Architecture:
    if (model_type := str(config.get("model_type"))) not in ARCHITECTURES:
        raise InputError(
            f"the pretrained model's model_type is {model_type}, which is not implemented. "
            f"Choose a model of the type {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[model_type]


def model_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """The `model` keys that correspond to a result of `read_config`."""
    architecture = architecture_of(config)
    keys = {"family": architecture.family, **architecture.implied}
    keys |= {key.name: config.get(field, key.default) for field, key in architecture.fields.items()}
    if architecture.chooses_window_layers and not config.get("use_sliding_window"):
        keys["sliding_window"] = None
    # Unset keys are derived again if a recipe changes the number of heads or the hidden size.
    heads, head_size = keys["num_attention_heads"], keys["kv_channels"]
    if keys["num_query_groups"] == heads:
        keys["num_query_groups"] = None
    if isinstance(head_size, int) and head_size * (heads or 0) == keys["hidden_size"]:
        keys["kv_channels"] = None
    return keys


def _origin(name: str, commit: str | None) -> str:
    return name if commit is None else f"{name}@{commit}"


def _with_plain_rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """Normalise transformers' several spellings of RoPE to `rope_theta` and `rope_scaling`."""
    config = dict(config)
    newer = config.pop("rope_parameters", None)
    written = config.pop("rope_scaling", None) or newer or {}
    if not isinstance(written, dict):
        raise InputError(f"config.json has {written!r} as RoPE's parameters. Correct it.")
    rope = dict(written)
    config |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    rope.setdefault("rope_type", rope.pop("type", "default"))
    if rope["rope_type"] == "llama3" and "max_position_embeddings" in config:
        rope.setdefault("original_max_position_embeddings", config["max_position_embeddings"])
    return config | {"rope_scaling": None if rope == {"rope_type": "default"} else rope}


def _rope_problems(rope: Mapping[str, Any] | None) -> Iterator[str]:
    if not isinstance(rope, dict):
        return
    if (kind := str(rope.get("rope_type"))) not in _ROPE_FIELDS:
        yield f"its rope_type {kind} is not implemented, only {', '.join(_ROPE_FIELDS)}."
    else:
        for field in sorted(rope.keys() - {"rope_type", *_ROPE_FIELDS[kind]}):
            yield f"its RoPE parameter {field} is not implemented. Choose another model."


def _field_problems(fields: Mapping[str, Any], architecture: Architecture) -> Iterator[str]:
    only = {**_ONLY, **architecture.only}
    only |= {field: (value,) for field, value in architecture.required.items()}
    fields = dict.fromkeys(architecture.required) | dict(fields)
    irrelevant = {*_IRRELEVANT.split(), *architecture.irrelevant, *architecture.dropouts}
    for field, value in fields.items():
        if field == "quantization_config":
            if value is not None:
                yield (
                    "it is quantised (quantization_config), and training needs floating-point "
                    "weights. Use the model that it was made from."
                )
        elif field in only:
            if value not in only[field]:
                yield (
                    f"config.json has {field}: {json.dumps(value)}, and only "
                    f"{json.dumps(only[field][0])} is implemented. Choose another model."
                )
        elif field not in irrelevant and not field.startswith("_"):
            yield (
                f"config.json has the field {field}, which is not implemented. If it does not "
                "change what the model computes, remove it in a local copy."
            )


def _read_frequencies(path: Path) -> list[float] | None:
    """`safe_open` would import torch or NumPy, which checking a recipe must not do."""
    from huggingface_hub import parse_local_safetensors_file_metadata

    try:
        tensors = parse_local_safetensors_file_metadata(path).tensors
        found = [info for key, info in tensors.items() if key.endswith(".inv_freq")]
        if not found:
            return None
        (start, stop), dtype = found[0].data_offsets, found[0].dtype
        with path.open("rb") as file:  # the offsets count from the end of the header
            file.seek(8 + int.from_bytes(file.read(8), "little") + start)
            data = file.read(stop - start)
        values = struct.unpack(f"<{found[0].shape[0]}{_STRUCT_CODES[dtype]}", data)
    except Exception as error:  # a damaged header raises many kinds, in the library too
        raise InputError(
            f"cannot read {path} ({error}). Fetch it again; a clone needs `git lfs pull`."
        ) from None
    if dtype == "BF16":  # the upper half of an fp32
        return [struct.unpack("<f", struct.pack("<I", each << 16))[0] for each in values]
    return list(values)
