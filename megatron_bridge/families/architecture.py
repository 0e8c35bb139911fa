"""How a type of transformers' models is described in our terms."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class ConfigKey(NamedTuple):
    """One of our `model` keys, and its value where config.json leaves the field out."""

    name: str
    default: Any


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """Import, export and adapters all work from this."""

    model_type: str
    model_class: str
    family: str

    fields: Mapping[str, ConfigKey]
    """The fields of config.json that we implement."""
    implied: Mapping[str, Any]
    """Our keys for which the type has no field, since all its models have one value."""
    only: Mapping[str, tuple[Any, ...]]
    """Fields of which we implement these values alone. transformers defaults to the first."""
    required: Mapping[str, Any] = field(default_factory=dict)
    """Fields that must have this value, which is not transformers' default."""
    irrelevant: tuple[str, ...] = ()
    """Fields that do not change what the model computes."""
    dropouts: tuple[str, ...] = ()
    """Fields that an export sets to `model.dropout`. An import leaves that to the recipe."""
    chooses_window_layers: bool = False
    """Whether `use_sliding_window`, `max_window_layers` and `layer_types` govern the window."""

    body: str
    """The prefix of all but the output layer. Old checkpoints lack it."""
    modules: Mapping[str, str]
    """Their name in the body for each of our modules outside the layers."""
    head: Mapping[str, str] = field(
        default_factory=lambda: {"output_layer.weight": "lm_head.weight"}
    )
    """Their whole name for each of our parameters after the final norm."""
    layers: str
    layer_modules: Mapping[str, tuple[str, ...]]
    """Our fused modules may be several of theirs: query, key and value; gate and values."""
    transposed: bool = False
    """Whether the layers' matrices are stored as `[in, out]`."""
    buffers: tuple[str, ...] = ()
    """The endings of stored tensors that are no weights of ours."""
    frequencies: str | None = None
    """A layer's rotary frequencies, if transformers reads them from the files."""
