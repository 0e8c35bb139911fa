"""Gemma 3's text model (Gemma Team, 2025): Gemma 2 with QK-norm, and a second base for RoPE."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron_bridge.families.gemma2 import GEMMA2
from megatron_bridge.families.llama import QK_NORMS, with_defaults
from megatron_bridge.families.spec import ConfigKey

_FIELDS = with_defaults(
    GEMMA2.fields,
    max_position_embeddings=131072,
    vocab_size=262208,
    rope_theta=1e6,
    final_logit_softcapping=None,
)
del _FIELDS["attn_logit_softcapping"]  # transformers has the field, and does not apply it


def _read(config: Mapping[str, Any]) -> dict[str, Any]:
    keys = dict(GEMMA2.read_config(config))
    if scaling := config["rope_scaling"]:  # transformers does not read YaRN's `truncate` here
        keys["rope_scaling"] = {key: scaling[key] for key in scaling if key != "truncate"}
    return keys


def _write(keys: Mapping[str, Any]) -> dict[str, Any]:
    local_base = keys["window_rotary_base"] or keys["rotary_base"]
    return {**GEMMA2.write_config(keys), "rope_local_base_freq": local_base}


GEMMA3 = replace(
    GEMMA2,
    name="gemma3",
    defaults={
        "norm_placement": "sandwich",
        "qk_layernorm": True,
        "sliding_window": 1024,
        "window_attn_skip_freq": 6,
        "rotary_base": 1e6,
        "window_rotary_base": 1e4,
    },
    model_type="gemma3_text",
    model_class="Gemma3ForCausalLM",
    multimodal_type="gemma3",
    fields={
        **_FIELDS,
        "sliding_window_pattern": ConfigKey(None, 6),
        "rope_local_base_freq": ConfigKey("window_rotary_base", 1e4),
    },
    only={**GEMMA2.only, "attn_logit_softcapping": (None,)},
    read_config=_read,
    write_config=_write,
    layer_modules={**GEMMA2.layer_modules, **QK_NORMS},
    renames={r"^language_model\.": "", r"^model\.language_model\.": "model."},
    left_out={r"(^|\.)(vision_tower|multi_modal_projector)\.": "the vision encoder"},
)
