"""`Family`: the traits of an architecture, and its map to transformers' config and tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args, get_origin

from megatron_bridge.errors import InputError, suggest

_PARTS = ("mlp", "attention", "core_attention", "norm")


class ConfigKey(NamedTuple):
    """What a field of `config.json` means."""

    name: str | None
    """A key of `model`, such as `moe.num_experts`. None for a field that `read_config` reads."""
    default: Any
    """The value where `config.json` leaves the field out."""


def _nothing(values: Mapping[str, Any]) -> Mapping[str, Any]:
    return {}


@dataclass(frozen=True, kw_only=True)
class Family:
    """Describes an architecture. Derive one from another with `dataclasses.replace`."""

    name: str
    """The value of `model.family`."""

    normalization: Literal["RMSNorm", "LayerNorm"] = "RMSNorm"
    """The kind of every norm."""
    zero_centered_gamma: bool = False
    """Whether an RMSNorm multiplies by 1 plus its weight, which then starts at zero."""
    position_embedding_type: Literal["rope", "learned_absolute"] = "rope"
    """Rotary positions (RoPE), or a learned table."""
    activation: Literal["silu", "gelu", "gelu_tanh", "relu", "squared_relu"] = "silu"
    """The MLP's activation function."""
    gated_linear_unit: bool = True
    """Whether the MLP has a gate, as in SwiGLU and GeGLU."""
    scale_embeddings: bool = False
    """Whether the embeddings are multiplied by the square root of the hidden size."""
    is_encoder: bool = False
    """Whether it is built like ESM-2: bidirectional, with a head for masked language modelling."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Its own defaults for keys of `model`, such as `{"qk_layernorm": True}`."""
    layers: Mapping[str, Any] = field(default_factory=dict)
    """Classes of its own for parts of a layer, under the keys of `model.layers`."""

    model_type: str | None = None
    """transformers' `model_type`. With None, the family is neither imported nor exported."""
    model_class: str | None = None
    """The name of transformers' class, such as `LlamaForCausalLM`."""
    multimodal_type: str | None = None
    """A `model_type` whose `text_config` is of this family. Only its text model is imported."""
    fields: Mapping[str, ConfigKey] = field(default_factory=dict)
    """The fields of `config.json` that it implements. An unknown field is refused."""
    only: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """Fields of which it implements only these values. The first is transformers' default."""
    required: Mapping[str, Any] = field(default_factory=dict)
    """Fields that must have this value, which is not transformers' default. An export sets them."""
    irrelevant: tuple[str, ...] = ()
    """Fields that do not change what the model computes."""
    dropouts: tuple[str, ...] = ()
    """Fields that an export sets to `model.dropout`. An import leaves the dropout to the recipe."""
    read_config: Callable[[Mapping[str, Any]], Mapping[str, Any]] = field(
        default_factory=lambda: _nothing
    )
    """From the `fields` of `config.json`, with their defaults, to the keys that need a formula."""
    write_config: Callable[[Mapping[str, Any]], Mapping[str, Any]] = field(
        default_factory=lambda: _nothing
    )
    """The reverse. It gets every key, with derived sizes, and with a 0 or 1 for each layer in
    `window_attn_skip_freq`, `no_rope_freq` and `moe.layer_freq`."""

    modules: Mapping[str, str] = field(default_factory=dict)
    """transformers' name for each module or tensor outside the layers."""
    layer_prefix: str = "model.layers"
    """What comes before a layer's number in transformers' names."""
    layer_modules: Mapping[str, str | tuple[str, ...]] = field(default_factory=dict)
    """transformers' name for each module or tensor of a layer. A fused module has several, and
    `{expert}` stands for an expert's number."""
    transposed: bool = False
    """Whether the layers' matrices are stored as `[in, out]`."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """Other spellings of stored tensors' names: a regular expression, and its replacement."""
    left_out: Mapping[str, str | None] = field(default_factory=dict)
    """Regular expressions for stored tensors that are not imported, each with a description for a
    notice, or None. `{num_layers}` stands for the number of layers."""
    _frequencies: str | None = None
    """The name of a layer's RoPE frequencies, if transformers reads them from the weight files."""

    def __post_init__(self) -> None:
        for trait, kind in Family.__annotations__.items():
            value, choices = getattr(self, trait), get_args(kind)
            origin: object = get_origin(kind)
            if origin is Literal and value not in choices:
                raise InputError(f"{trait} is {value!r}. {suggest(str(value), choices)}")
        for part in self.layers.keys() - set(_PARTS):
            raise InputError(f"layers has {part!r}. {suggest(str(part), _PARTS)}")
        if self.zero_centered_gamma and self.normalization != "RMSNorm":
            raise InputError("zero_centered_gamma is for RMSNorm. Change one of them.")
        if self.scale_embeddings and self.is_encoder:
            raise InputError("scale_embeddings is not for an encoder. Change one of them.")
