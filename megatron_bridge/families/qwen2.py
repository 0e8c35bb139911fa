"""Qwen2 and Qwen2.5 (Yang et al., 2024): Llama with biases on the query, key and value."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron_bridge.families.layer_patterns import read_windows, write_windows
from megatron_bridge.families.llama import FIELDS, LLAMA, read_biases, with_defaults, write_biases
from megatron_bridge.families.spec import ConfigKey

WINDOWS = {
    "sliding_window": ConfigKey("sliding_window", 4096),
    "use_sliding_window": ConfigKey(None, False),
    "max_window_layers": ConfigKey(None, 28),
    "layer_types": ConfigKey(None, None),
}


def _read(config: Mapping[str, Any]) -> dict[str, Any]:
    later = (n >= config["max_window_layers"] for n in range(config["num_hidden_layers"]))
    return read_biases(config) | read_windows(config, later)


def _write(keys: Mapping[str, Any]) -> dict[str, Any]:
    if keys["sliding_window"] is None:
        return write_biases(keys) | {"use_sliding_window": False}
    # Programs that predate `layer_types` read how many layers come before the first window.
    before = [*keys["window_attn_skip_freq"], 1].index(1)
    switches = {"use_sliding_window": True, "max_window_layers": before}
    return write_biases(keys) | write_windows(keys) | switches


QWEN2 = replace(
    LLAMA,
    name="qwen2",
    defaults={"add_qkv_bias": True},
    model_type="qwen2",
    model_class="Qwen2ForCausalLM",
    fields=with_defaults(
        FIELDS | WINDOWS,
        intermediate_size=22016,
        num_key_value_heads=32,
        max_position_embeddings=32768,
        vocab_size=151936,
    ),
    only={**LLAMA.only, "use_mrope": (False,)},
    read_config=_read,
    write_config=_write,
)
