"""Checks that an export would lose nothing of a model: no tensor, no patch and no training."""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.custom_model import CustomModelConfig, read_model
from megatron_bridge.config.sections.model import ModelConfig
from megatron_bridge.core.run import ExportFormat
from megatron_bridge.core.shapes import parameter_shapes
from megatron_bridge.core.split_linear import Merges, adapter_tensors
from megatron_bridge.engine.model.model import Model
from megatron_bridge.errors import InputError, some_of
from megatron_bridge.models.weight_map import Shape, WeightMap

USE_HUGGINGFACE = "Use the format huggingface, which writes the whole model."

# The one merge that peft's LoRA format can hold, matched without spaces.
_LOW_RANK = re.compile(r"weight\+(?P<scale>\w+)\*\((?P<up>\w+)@(?P<down>\w+)\)")


@dataclass(frozen=True, kw_only=True)
class ModelContents:
    """The tensors and patches of a checkpoint, or of a run that has yet to write one."""

    recipe: Mapping[str, Any]
    vocab_size: int
    shapes: Mapping[str, Shape]
    """The shape of each parameter and buffer. In a run, every buffer is listed as a scalar."""
    trained: Collection[str]
    patches: Collection[str]
    merges: Merges

    @classmethod
    def of_model(cls, model: Model, recipe: Recipe) -> Self:
        return cls(
            recipe=recipe.to_dict(),
            vocab_size=model.vocab_size,
            shapes={name: model.shapes.get(name, ()) for name in sorted(model.weight_names)},
            trained=model.trainable_names,
            patches=model.patches,
            merges=model.merges,
        )

    @property
    def model(self) -> ModelConfig:
        if isinstance(model := read_model(self.recipe["model"]), CustomModelConfig):
            raise InputError(
                f"transformers and Megatron do not know the model that {model.family} builds. "
                "Use the checkpoint in `eval` or with init_from, or read its tensors."
            )
        if model.moe is not None:
            raise InputError(
                "a model with experts (model.moe) cannot be converted for transformers, peft or "
                "Megatron. Use the checkpoint in `eval` or with init_from, or read its tensors."
            )
        return model

    @property
    def adapter_names(self) -> set[str]:
        """The tensors that an export merges into the weights of their layers."""
        layers = self.merges.items()
        return {f"{layer}.{key}" for layer, merges in layers for key in adapter_tensors(merges)}

    def low_rank_names(self, layer: str) -> list[str]:
        """The names of A, B and the scale of a layer's adapter. Refuses any adapter but LoRA."""
        match self.merges[layer]:
            case [{"weight": formula, **others}] if not others:
                if found := _LOW_RANK.fullmatch(formula.replace(" ", "")):
                    names = [f"{layer}.{found[key]}" for key in ("down", "up", "scale")]
                    if names[2] in self.shapes and math.prod(self.shapes[names[2]]) == 1:
                        return names
        raise InputError(
            f"the format peft holds only LoRA, and {layer} does not merge as "
            f"weight + scale * (B @ A). {USE_HUGGINGFACE}"
        )

    def check(self, format: ExportFormat, ignore_patches: bool) -> None:
        if format == "megatron":
            if self.model.is_encoder:
                raise InputError(
                    f"Megatron's GPTModel is no {self.model.family}. {USE_HUGGINGFACE}"
                )
            plain = parameter_shapes(self.model, self.vocab_size)
            self._check_equals(plain, "Megatron's GPTModel", ignore_patches)
        else:
            self.weight_map(ignore_patches)
        if format == "peft":
            self._check_peft()

    def weight_map(self, ignore_patches: bool) -> WeightMap:
        """Refuses a model whose export would compute something else in transformers."""
        found = WeightMap(self.model, self.vocab_size)
        their_model = f"transformers' {found.architecture.model_class}"
        self._check_equals(found.shapes, their_model, ignore_patches)
        return found

    def _check_equals(
        self, plain: Mapping[str, Shape], their_model: str, ignore_patches: bool
    ) -> None:
        advice = "Use the checkpoint with the hook that patches it, in `eval` or with init_from."
        known = {*plain, *self.adapter_names}
        if extra := [name for name in self.shapes if name not in known]:
            raise InputError(
                f"{their_model} has no place for {some_of(extra)}. {advice} "
                "To be exported, an adapter must call SplitLinear.declare_merge."
            )
        if lost := [name for name, shape in plain.items() if self.shapes.get(name) != shape]:
            raise InputError(
                f"a patch removed or resized {some_of(lost)}, which {their_model} needs. {advice}"
            )
        # Counted, so that an adapter does not hide another patch of the same layer.
        declared = Counter({layer: len(merges) for layer, merges in self.merges.items()})
        if not ignore_patches and (other := list(Counter(self.patches) - declared)):
            raise InputError(
                f"a hook patched {some_of(other)}, and {their_model} would run without that. "
                "If it computes the same, set the option ignore_patches (--ignore-patches)."
            )

    def _check_peft(self) -> None:
        """Refuses a model that is more than its pretrained base and its LoRA weights."""
        model, adapters = self.model, self.adapter_names
        if not adapters:
            raise InputError(
                f"the model has no LoRA weights to make an adapter of. {USE_HUGGINGFACE}"
            )
        for layer in self.merges:
            self.low_rank_names(layer)
        if not (model.pretrained and model.load_weights) or self.recipe.get("init_from"):
            raise InputError(
                "an adapter needs its base, and this run did not start from the weights of a "
                f"model.pretrained. {USE_HUGGINGFACE}"
            )
        if lost := [name for name in self.trained if name not in adapters]:
            raise InputError(
                f"an adapter would lose the training of {some_of(lost)}. {USE_HUGGINGFACE}"
            )
