"""SmolLM3 (Bakouch et al., 2025): Llama without RoPE in every fourth layer (NoPE)."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron_bridge.families.layer_patterns import every_nth, read_windows, write_windows
from megatron_bridge.families.llama import LLAMA, read_biases, with_defaults, write_biases
from megatron_bridge.families.spec import ConfigKey


def _read(config: Mapping[str, Any]) -> dict[str, Any]:
    layers, interval = range(config["num_hidden_layers"]), config["no_rope_layer_interval"]
    # Despite its name, `no_rope_layers` has a 1 for a layer with RoPE.
    has_rope = config["no_rope_layers"] or [(n + 1) % interval for n in layers]
    without = [int(not each) for each in has_rope[: len(layers)]]
    windows = read_windows(config, map(bool, without))
    return read_biases(config) | windows | {"no_rope_freq": every_nth(without, 1)}


def _write(keys: Mapping[str, Any]) -> dict[str, Any]:
    fields = {
        "no_rope_layers": [1 - each for each in keys["no_rope_freq"]],
        "use_sliding_window": keys["sliding_window"] is not None,
    }
    return fields | write_biases(keys) | write_windows(keys)


SMOLLM3 = replace(
    LLAMA,
    name="smollm3",
    defaults={"no_rope_freq": 4},
    model_type="smollm3",
    model_class="SmolLM3ForCausalLM",
    fields={
        **with_defaults(
            LLAMA.fields,
            num_hidden_layers=36,
            hidden_size=2048,
            num_attention_heads=16,
            num_key_value_heads=4,
            max_position_embeddings=32768,
            vocab_size=128256,
            tie_word_embeddings=True,
            rope_theta=2e6,
        ),
        "no_rope_layers": ConfigKey(None, None),
        "no_rope_layer_interval": ConfigKey(None, 4),
        "sliding_window": ConfigKey("sliding_window", None),
        "use_sliding_window": ConfigKey(None, False),
        "layer_types": ConfigKey(None, None),
    },
    irrelevant=(*LLAMA.irrelevant, "max_window_layers"),
    read_config=_read,
    write_config=_write,
)
