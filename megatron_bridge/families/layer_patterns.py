"""Which layers have a window, RoPE or experts, in the spellings of transformers' configs."""

from collections.abc import Iterable, Mapping
from typing import Any

from megatron_bridge.errors import InputError

_WINDOWED, _FULL = "sliding_attention", "full_attention"
_NO_WINDOW = {"sliding_window": None, "window_attn_skip_freq": None}


def read_windows(config: Mapping[str, Any], usual: Iterable[bool]) -> dict[str, Any]:
    """The keys for `sliding_window` and `layer_types`. `usual` holds where the latter is unset."""
    types = config["layer_types"]
    if types is not None and (odd := [each for each in types if each not in (_WINDOWED, _FULL)]):
        raise InputError(f"its layer type {odd[0]} is not implemented. Correct it.")
    marks = [int(each) for each in (usual if types is None else (t == _WINDOWED for t in types))]
    if not (config["sliding_window"] and config.get("use_sliding_window", True)):
        return _NO_WINDOW
    return {
        "sliding_window": config["sliding_window"],
        "window_attn_skip_freq": None if all(marks) else every_nth(marks, 0),
    }


def write_windows(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {"layer_types": [_WINDOWED if each else _FULL for each in keys["window_attn_skip_freq"]]}


def every_nth(marks: list[int], exception: int) -> int | list[int]:
    """N, if just every N-th layer is the exception: that holds for any number of layers."""
    if exception not in marks:
        return marks
    period = marks.index(exception) + 1
    is_periodic = all((m == exception) == (n % period == 0) for n, m in enumerate(marks, 1))
    return period if is_periodic else marks


def read_sparse_layers(config: Mapping[str, Any]) -> dict[str, Any]:
    """The MoE layers of Qwen's configs."""
    dense, step = config["mlp_only_layers"] or (), config["decoder_sparse_step"]
    layers = range(config["num_hidden_layers"])
    return moe_layers([int(n not in dense and (n + 1) % step == 0) for n in layers])


def write_sparse_layers(keys: Mapping[str, Any]) -> dict[str, Any]:
    dense = [n for n, has_experts in enumerate(keys["moe.layer_freq"]) if not has_experts]
    return {"decoder_sparse_step": 1, "mlp_only_layers": dense}


def moe_layers(marks: list[int]) -> dict[str, Any]:
    return {"moe.layer_freq": 1 if all(marks) else marks}
