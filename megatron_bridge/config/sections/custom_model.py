"""The `model` section when `family` names a user's function."""

import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, SerializerFunctionWrapHandler, model_serializer

from megatron_bridge.config.references import absolute_reference, import_reference, reference_of
from megatron_bridge.config.sections.base import Heads, Layers, SequenceLength, Width
from megatron_bridge.config.sections.inheritance import with_family_defaults
from megatron_bridge.config.sections.model import (
    FamilyName,
    ModelConfig,
    gated_ffn_size,
)
from megatron_bridge.config.sections.parallel import ParallelConfig
from megatron_bridge.errors import InputError
from megatron_bridge.families.catalog import FOR_CUSTOM_MODELS, family_named
from megatron_bridge.families.spec import Family

_SIZES = ("num_layers", "hidden_size", "num_attention_heads")


def _read_builder(written: Any) -> str:
    return absolute_reference(written) if isinstance(written, str) else reference_of(written)


class CustomModelConfig(ModelConfig):
    """The sizes are optional, since only a model built from Megatron's modules needs them."""

    family: Annotated[str, BeforeValidator(_read_builder)]
    """The function or class that builds the model: `file.py:build` or `package.module:build`."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The keyword arguments for the function or class that a custom `family` names."""
    base_family: FamilyName | None = None
    """The built-in family that `context.megatron` describes, for a custom `family`. By default it
    is `gpt`."""
    num_layers: Layers = 1
    """Needed only for Megatron's modules."""
    hidden_size: Width = 1
    """Needed only for Megatron's modules."""
    num_attention_heads: Heads = 1
    """Needed only for Megatron's modules."""
    seq_length: SequenceLength = 1
    """The sequence length. If unset, the model gets a Python dataset's items unchanged."""

    @property
    def traits(self) -> Family:
        return family_named(self.base_family) if self.base_family else FOR_CUSTOM_MODELS

    @property
    def ffn_size(self) -> int:
        """Without `base_family` the default is a gated MLP's, which stored runs depend on."""
        if self.base_family is None and self.ffn_hidden_size is None:
            return gated_ffn_size(self.hidden_size)
        return super().ffn_size

    @property
    def is_built_in(self) -> bool:
        return False

    @property
    def reads_tokens(self) -> bool:
        return "seq_length" in self.model_fields_set

    def explicit(self) -> dict[str, Any]:
        """The keys that were set. `family` omits the file's folder, since the file may move."""
        return self.model_dump() | {"family": Path(self.family).name}

    def builder(self) -> Callable[..., Any]:
        if not callable(build := import_reference(self.family)):
            raise InputError(f"{self.family} is not a function or a class.")
        return build

    def problems(self, parallel: ParallelConfig | None) -> Iterator[str]:
        try:
            signature = inspect.signature(self.builder())
            context = {"context": None} if "context" in signature.parameters else {}
            signature.bind(**self.options, **context)
        except InputError as error:
            yield f"model.family: {error}"
        except TypeError as error:
            yield f"model.options: {self.family} {error}. Give the keywords that it takes."
        if self.pretrained:
            yield "model.pretrained: it is for the built-in families. Remove it, or use init_from."
        for key in self._beyond_megatrons_layers():
            yield f"model.{key}: it is for the built-in families. Remove it, or use model.layers."
        if set(self.recompute_modules or ()) - {"core_attn"}:
            yield (
                "model.recompute_modules: mlp and layernorm are for the built-in families. "
                "Remove it, or set recompute_granularity=full."
            )
        if parallel and parallel.tp * parallel.pp > 1 and not self.model_fields_set >= {*_SIZES}:
            yield (
                "parallel: a plain module can only be data-parallel. Set tp and pp to 1 or, for "
                f"Megatron's modules, give model.{', model.'.join(_SIZES)}."
            )

    def _beyond_megatrons_layers(self) -> list[str]:
        """The keys that only our own layers implement, which a custom model does not get."""
        traits = self.traits
        asked = {
            "layers": self.layers,
            "moe": self.moe,
            "multi_latent_attention": self.multi_latent_attention,
            "norm_placement": self.norm_placement != "pre",
            "qk_layernorm_across_heads": self.qk_layernorm_across_heads,
            "window_rotary_base": self.window_rotary_base,
            "add_bias_linear": self.has_attention_bias != self.has_mlp_bias,
            "rope_scaling": self.base_family and self.rope_scaling,
            "base_family": traits.is_encoder or traits.scale_embeddings or traits.layers,
        }
        return [key for key, is_set in asked.items() if is_set]

    @classmethod
    def _with_inherited_keys(cls, written: dict[str, Any]) -> dict[str, Any]:
        return with_family_defaults(written, written.get("base_family"))

    @model_serializer(mode="wrap")
    def _only_what_was_given(self, serialise: SerializerFunctionWrapHandler) -> Any:
        return {k: v for k, v in serialise(self).items() if k in self.model_fields_set}
