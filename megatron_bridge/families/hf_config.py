"""Converts between a model's config.json and the keys of `model`, without torch."""

import json
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from megatron_bridge import limits
from megatron_bridge.errors import InputError, refuse
from megatron_bridge.families.catalog import TRANSFORMERS, family_of_type, recipe_name
from megatron_bridge.families.llama import LLAMA
from megatron_bridge.families.spec import Family
from megatron_bridge.storage.hub import Repository

FREQUENCIES = "_inv_freq"
FP8_BLOCK = "_fp8_block"
"""The rows and columns of a stored FP8 matrix that share one scale."""
QUANTISED = (
    "it is quantised (quantization_config), and training needs floating-point weights. "
    "Use the model that it was made from."
)

_AS_MODULE = f"To train it as transformers' own module, set model.family={TRANSFORMERS}."
# Many models take 128k tokens, which nobody wants to train on by accident.
_MAX_DEFAULT_SEQUENCE = 2048
# ESM-2's config.json says 1026, the length of a position table that the model does not use.
_ENCODER_SEQUENCE = 1024
_ORIGIN, _IS_WHOLE = "_origin", "_is_whole"
_STRUCT_CODES = {"F64": "d", "F32": "f", "F16": "e", "BF16": "H"}
ROPE_FIELDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": (
        *("factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "truncate"),
        *("attention_factor", "mscale", "mscale_all_dim"),
    ),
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
    begin_suppress_tokens exponential_decay_length_penalty output_router_logits
"""


def read_config(
    name: str, revision: str | None, stored: object
) -> tuple[dict[str, Any], str | None]:
    """The fields of config.json that matter to its family, and the hub's commit.

    `stored` is what an earlier call returned. If that was for this model, nothing is read.
    """
    config, commit = whole_config(name, revision, stored)
    if not config.get(_IS_WHOLE):
        return config, commit
    family = family_of(config)
    quantization = config.get("quantization_config")
    if config["model_type"] == family.multimodal_type:
        config = _text_config(config, family)
    config = _with_plain_rope(config) if "rope_scaling" in family.fields else dict(config)
    kept = ["model_type", *family.fields]
    others = {field: value for field, value in config.items() if field not in kept}
    if block := _fp8_block(quantization):
        config[FP8_BLOCK], quantization = block, None
    others["quantization_config"] = quantization
    problems = [*_field_problems(others, family), *_rope_problems(config.get("rope_scaling"))]
    refuse([f"{name}: {problem}" for problem in problems])
    relevant = {field: config[field] for field in (*kept, FP8_BLOCK) if field in config}
    return {_ORIGIN: _origin(name, commit), **relevant}, commit


def whole_config(
    name: str, revision: str | None, stored: object
) -> tuple[dict[str, Any], str | None]:
    """config.json with a note of its origin, and the hub's commit. Or `stored`, if it is that."""
    if isinstance(stored, dict) and stored.get(_ORIGIN) == _origin(name, revision):
        return stored, revision
    config, commit = Repository(name, revision).config()
    # A recipe holds no infinity, so it gets the spelling that transformers 5 has for one.
    config = json.loads(json.dumps(config), parse_constant=lambda text: {"__float__": text})
    return {_ORIGIN: _origin(name, commit), _IS_WHOLE: True} | public_fields(config), commit


def public_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """Without the notes that this module adds, which a file must not be able to set."""
    notes = _ORIGIN, _IS_WHOLE, FREQUENCIES, FP8_BLOCK
    return {field: value for field, value in config.items() if field not in notes}


def with_frequencies(config: dict[str, Any], name: str, commit: str | None) -> dict[str, Any]:
    """Add the RoPE frequencies from the weight files, for a type that stores them there.

    ESM-2 was trained with its frequencies rounded to fp16, and transformers uses the stored ones.
    """
    if family_of(config)._frequencies is None or FREQUENCIES in config:
        return config
    for path in Repository(name, commit).weight_files():
        if frequencies := _read_frequencies(path):
            return config | {FREQUENCIES: frequencies}
    return config | {FREQUENCIES: None}


def family_of(config: Mapping[str, Any]) -> Family:
    if (family := family_of_type(model_type := config.get("model_type"))) is None:
        raise InputError(
            f"no family imports the pretrained model's model_type, {model_type}. {_AS_MODULE}"
        )
    return family


def model_keys(config: Mapping[str, Any], family: Family | None = None) -> dict[str, Any]:
    """The keys of `model` for a result of `read_config`. A section's keys are dotted."""
    family = family or family_of(config)
    fields = {field: config.get(field, key.default) for field, key in family.fields.items()}
    for field, key in family.fields.items():  # a count may be written as 32.0
        if (
            type(key.default) is int
            and type(value := fields[field]) is float
            and value.is_integer()
        ):
            fields[field] = int(value)
    keys = {"family": recipe_name(family), **family.defaults}
    keys |= {key.name: fields[field] for field, key in family.fields.items() if key.name}
    if isinstance(keys.get("num_layers"), int):  # a family may loop over the layers
        limits.LAYERS.check(keys["num_layers"], "config.json, for model.num_layers")
    keys |= _derived_keys(family, fields)
    # Unset keys are derived again if a recipe changes the number of heads or the hidden size.
    heads, head_size = keys.get("num_attention_heads"), keys.get("kv_channels")
    if keys.get("num_query_groups") == heads:
        keys["num_query_groups"] = None
    if isinstance(head_size, int) and head_size * (heads or 0) == keys.get("hidden_size"):
        keys["kv_channels"] = None
    return keys


def config_for(family: Family, keys: Mapping[str, Any]) -> dict[str, Any]:
    """config.json for dotted `keys`. RoPE is in transformers 4's format, which 5 reads too."""
    fields = {field: keys[key.name] for field, key in family.fields.items() if key.name}
    fields |= {k: v for k, v in family.write_config(keys).items() if k in family.fields}
    if rope := fields.get("rope_scaling"):
        known = "rope_type", *ROPE_FIELDS[rope["rope_type"]]
        fields["rope_scaling"] = {key: rope[key] for key in known if rope[key] is not None}
    return {
        "architectures": [family.model_class],
        "model_type": family.model_type,
        **fields,
        **family.required,
        **dict.fromkeys(family.dropouts, keys["dropout"]),
    }


def default_seq_length(context: object, window: object = None, family: Family | None = None) -> int:
    """The model's context length, up to a limit."""
    longest = _ENCODER_SEQUENCE if family and family.is_encoder else _MAX_DEFAULT_SEQUENCE
    # Existing runs of these families have a default that fits inside their window.
    stated = [context, window] if family and recipe_name(family) == LLAMA.name else [context]
    return min([longest, *(each for each in stated if isinstance(each, int) and each > 0)])


def _derived_keys(family: Family, fields: dict[str, Any]) -> Mapping[str, Any]:
    def attempt(changes: dict[str, Any]) -> Mapping[str, Any] | None:
        try:
            return family.read_config(fields | changes)
        except InputError:
            raise
        except (TypeError, ValueError, ArithmeticError):
            return None

    if (keys := attempt({})) is not None:
        return keys
    # The field at fault is the one with whose default it works.
    faulty = (f for f, key in family.fields.items() if attempt({f: key.default}) is not None)
    named = next(
        (f"{field}: {json.dumps(fields[field]):.80}" for field in faulty), "several values"
    )
    raise InputError(f"config.json has {named}, which the family cannot use. Correct it.")


def _origin(name: str, commit: str | None) -> str:
    return name if commit is None else f"{name}@{commit}"


def _text_config(config: Mapping[str, Any], family: Family) -> dict[str, Any]:
    if not isinstance(text := config.get("text_config") or {}, dict):
        raise InputError(f"config.json has {text!r} as its text_config. Correct it.")
    outer = {field: config[field] for field in ("tie_word_embeddings",) if field in config}
    return public_fields(text) | outer | {"model_type": family.model_type}


def _fp8_block(quantization: object) -> list[int] | None:
    """The block size of DeepSeek's FP8 format, if that is the quantisation."""
    if not (isinstance(quantization, dict) and quantization.get("quant_method") == "fp8"):
        return None
    match quantization.get("weight_block_size"):
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return [rows, columns]
    return None


def _with_plain_rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """Normalise transformers' several spellings of RoPE to `rope_theta` and `rope_scaling`."""
    config = dict(config)
    newer = config.pop("rope_parameters", None)
    if isinstance(newer, dict) and "full_attention" in newer:  # a set for each type of layer
        local = _rope_parameters(newer.get("sliding_attention"))
        if "rope_theta" in local:
            config["rope_local_base_freq"] = local.pop("rope_theta")
        if local != {"rope_type": "default"}:
            raise InputError(
                f"its windowed layers scale RoPE, which is not implemented. {_AS_MODULE}"
            )
        newer = newer["full_attention"]
    rope = _rope_parameters(config.pop("rope_scaling", None) or newer)
    config |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if rope["rope_type"] in ("llama3", "yarn") and "max_position_embeddings" in config:
        rope.setdefault("original_max_position_embeddings", config["max_position_embeddings"])
    return config | {"rope_scaling": None if rope == {"rope_type": "default"} else rope}


def _rope_parameters(written: object) -> dict[str, Any]:
    if not isinstance(written := written or {}, dict):
        raise InputError(f"config.json has {written!r} as RoPE's parameters. Correct it.")
    rope = {key: value for key, value in written.items() if value is not None}
    rope.setdefault("rope_type", rope.pop("type", "default"))
    return rope


def _rope_problems(rope: Mapping[str, Any] | None) -> Iterator[str]:
    if not isinstance(rope, dict):
        return
    if (kind := str(rope.get("rope_type"))) not in ROPE_FIELDS:
        known = ", ".join(ROPE_FIELDS)
        yield f"its rope_type {kind} is not implemented, only {known}. {_AS_MODULE}"
    else:
        for field in sorted(rope.keys() - {"rope_type", *ROPE_FIELDS[kind]}):
            yield f"its RoPE parameter {field} is not implemented. {_AS_MODULE}"


def _field_problems(fields: Mapping[str, Any], family: Family) -> Iterator[str]:
    only = {**_ONLY, **family.only}
    only |= {field: (value,) for field, value in family.required.items()}
    fields = dict.fromkeys(family.required) | dict(fields)
    irrelevant = {*_IRRELEVANT.split(), *family.irrelevant, *family.dropouts}
    advice = "Choose another model." if family.is_encoder else _AS_MODULE
    for field, value in fields.items():
        if field == "quantization_config":
            if value is not None:
                yield QUANTISED
        elif field in irrelevant or field.startswith("_"):
            continue
        elif field not in only:
            yield (
                f"config.json has the field {field}, which is not implemented. If it does not "
                f"change what the model computes, remove it in a local copy. {advice}"
            )
        elif value not in only[field]:
            yield (
                f"config.json has {field}: {json.dumps(value)}, and only "
                f"{json.dumps(only[field][0])} is implemented. {advice}"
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
