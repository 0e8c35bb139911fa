"""The description of a Hugging Face model type: its config fields and its weight names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class ConfigKey(NamedTuple):
    """One of our `model` keys, and its value where config.json leaves the field out."""

    name: str
    default: Any


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """Maps one `model_type` to our config keys and modules, for import, export and LoRA."""

    model_type: str
    model_class: str
    family: str

    fields: Mapping[str, ConfigKey]
    """The fields of config.json that we implement."""
    implied: Mapping[str, Any]
    """Our keys that have no field in config.json, because all models of the type share a value."""
    only: Mapping[str, tuple[Any, ...]]
    """Fields for which we implement only these values. The first is transformers' default."""
    required: Mapping[str, Any] = field(default_factory=dict)
    """Fields that must have this value, which is not transformers' default."""
    irrelevant: tuple[str, ...] = ()
    """Fields that do not change what the model computes."""
    dropouts: tuple[str, ...] = ()
    """Fields that an export sets to `model.dropout`. An import leaves the dropout to the recipe."""
    chooses_window_layers: bool = False
    """Whether `use_sliding_window`, `max_window_layers` and `layer_types` govern the window."""

    body: str
    """The prefix of every weight's name outside the LM head. Old checkpoints lack it."""
    modules: Mapping[str, str]
    """For each of our modules outside the layers, its Hugging Face name after `body`."""
    head: Mapping[str, str] = field(
        default_factory=lambda: {"output_layer.weight": "lm_head.weight"}
    )
    """For each of our parameters after the final norm, its full Hugging Face name."""
    layers: str
    layer_modules: Mapping[str, tuple[str, ...]]
    """The Hugging Face modules for each of a layer's: several for fused QKV and fused gate/up."""
    transposed: bool = False
    """Whether the layers' matrices are stored as `[in, out]`."""
    buffers: tuple[str, ...] = ()
    """The name suffixes of stored tensors that are not parameters of our model."""
    frequencies: str | None = None
    """The name of a layer's RoPE frequencies, if transformers reads them from the weight files."""
