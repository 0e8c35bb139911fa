"""`LayerContext`, the argument of a class in `model.layers`, and the call of such a class."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from megatron_bridge.config.references import import_reference
from megatron_bridge.config.sections.model import ModelConfig
from megatron_bridge.errors import InputError, RecipeError, first_line, suggest

if TYPE_CHECKING:
    from torch.nn import Module

LinearFactory = Callable[[int, int, bool, int, int], "Module"]
"""Takes the input and output features, whether there is a bias, the split axis and the blocks."""

_ARGUMENTS = {
    "mlp": ("hidden",),
    "attention": ("hidden", "rotate"),
    "core_attention": ("query", "key", "value"),
    "norm": ("values",),
}
_SCORES = ("sliding_window", "softmax_scale", "attn_logit_softcapping")
# The keys that only the replaced part would have applied.
_LEFT_TO_THE_PART = {
    "core_attention": _SCORES,
    "attention": (*_SCORES, "qk_layernorm", "qk_layernorm_across_heads", "add_qkv_bias"),
}


@dataclass(frozen=True, kw_only=True)
class LayerContext:
    """The first argument of a class that `model.layers` names."""

    model: Any
    """The keys of the recipe's `model`, as attributes, with the derived sizes filled in. In a layer
    without a window, `sliding_window` is None."""
    layer: int | None
    """The layer's number in the whole model, from 0. None for the final norm."""
    size: int
    """The number of features in the last axis of the part's input."""
    heads: range
    """The query heads that this rank computes: all of them, unless tensor parallelism is on."""
    _linear: LinearFactory = field(repr=False)

    def column_linear(
        self, in_features: int, out_features: int, *, bias: bool = False, blocks: int = 1
    ) -> Module:
        """A linear layer whose output features tensor parallelism splits among the ranks.

        With `blocks=2`, a rank has its share of each half, so `chunk(2, -1)` works in every layout.
        """
        return self._linear(in_features, out_features, bias, 0, blocks)

    def row_linear(self, in_features: int, out_features: int, *, bias: bool = False) -> Module:
        """A linear layer that takes a `column_linear`'s split features, and returns whole ones."""
        return self._linear(in_features, out_features, bias, 1, 1)


class _WatchedKeys:
    """Notes which keys a part reads, so that none is ignored in silence."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values
        self._read: set[str] = set()

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_") or key not in self._values:
            advice = "" if key.startswith("_") else suggest(key, self._values)
            raise AttributeError(f"model has no key {key}. {advice}")
        self._read.add(key)
        return self._values[key]


def build_part(
    model: ModelConfig,
    kind: str,
    layer: int | None,
    size: int,
    heads: range | None = None,
    linear: LinearFactory | None = None,
) -> Module:
    """Call the class of `model.layers.<kind>`. By default it is built for one process."""
    import torch

    values = model.explicit() | {"softmax_scale": model.attention_scale}
    if layer is not None:
        values["sliding_window"] = model.window_of(layer)
    keys, heads = _WatchedKeys(values), heads or range(model.num_attention_heads)
    linear = linear or plain_linear
    context = LayerContext(model=keys, layer=layer, size=size, heads=heads, _linear=linear)
    entry = model.parts[kind]
    options = dict(entry) if isinstance(entry, dict) else {"type": entry}
    named = options.pop("type")
    try:
        build: Any = import_reference(named) if isinstance(named, str) else named
        module = build(context, **options)
    except InputError as error:
        raise RecipeError(f"model.layers.{kind}: {error}") from None
    except Exception as error:
        raise RecipeError(
            f"model.layers.{kind}: {named} cannot be built ({type(error).__name__}: "
            f"{first_line(error)}). It is called with a LayerContext, and then its options."
        ) from error
    if not isinstance(module, torch.nn.Module):
        raise RecipeError(f"model.layers.{kind}: expected a torch.nn.Module, not {module!r:.60}.")
    arguments = _ARGUMENTS[kind]
    try:
        inspect.signature(module.forward).bind(*arguments)
    except TypeError:
        raise RecipeError(
            f"model.layers.{kind}: {type(module).__name__} needs "
            f"`def forward(self, {', '.join(arguments)})`."
        ) from None
    for key in _LEFT_TO_THE_PART.get(kind, ()):
        if values[key] and key not in keys._read:
            raise RecipeError(
                f"model.layers.{kind}: {type(module).__name__} would ignore model.{key}. Read "
                f"context.model.{key} in its constructor and apply it, or turn that key off."
            )
    return module


def plain_linear(inputs: int, outputs: int, bias: bool, axis: int, blocks: int) -> Module:
    import torch

    return torch.nn.Linear(inputs, outputs, bias)


def part_shapes(
    model: ModelConfig, kind: str, layer: int | None, size: int
) -> dict[str, tuple[int, ...]]:
    """Builds the part without memory, unless its constructor needs the values of tensors."""
    import torch

    module = None
    with torch.random.fork_rng([]):
        with suppress(RecipeError), torch.device("meta"):
            module = build_part(model, kind, layer, size)
        if module is None:
            module = build_part(model, kind, layer, size)
    return {name: tuple(each.shape) for name, each in module.named_parameters()}
