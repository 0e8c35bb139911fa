"""The `model` section when `family` names a user's function."""

import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, SerializerFunctionWrapHandler, model_serializer

from megatron_bridge.config.references import absolute_reference, import_reference, reference_of
from megatron_bridge.config.sections.base import Heads, Layers, SequenceLength, Width
from megatron_bridge.config.sections.model import ModelConfig
from megatron_bridge.config.sections.parallel import ParallelConfig
from megatron_bridge.errors import InputError

_SIZES = ("num_layers", "hidden_size", "num_attention_heads")


def _read_builder(written: Any) -> str:
    return absolute_reference(written) if isinstance(written, str) else reference_of(written)


class CustomModelConfig(ModelConfig):
    """The sizes are optional, since only a model built from Megatron's modules needs them."""

    family: Annotated[str, BeforeValidator(_read_builder)]  # type: ignore[assignment]
    """The function or class that builds the model: `file.py:build` or `package.module:build`."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The keyword arguments for the function or class that a custom `family` names."""
    num_layers: Layers = 1
    """Needed only for Megatron's modules."""
    hidden_size: Width = 1
    """Needed only for Megatron's modules."""
    num_attention_heads: Heads = 1
    """Needed only for Megatron's modules."""
    seq_length: SequenceLength = 1
    """The sequence length. If unset, the model gets a Python dataset's items unchanged."""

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

    @model_serializer(mode="wrap")
    def _only_what_was_given(self, serialise: SerializerFunctionWrapHandler) -> Any:
        return {k: v for k, v in serialise(self).items() if k in self.model_fields_set}


def read_model(written: Any) -> ModelConfig:
    family = written.get("family") if isinstance(written, dict) else None
    is_custom = callable(family) or (isinstance(family, str) and ":" in family)
    return (CustomModelConfig if is_custom else ModelConfig).model_validate(written or {})
