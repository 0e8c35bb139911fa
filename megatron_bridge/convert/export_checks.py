"""Checks that an export would lose nothing of a model: no tensor, no patch and no training."""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from megatron_bridge.checkpoint import listing
from megatron_bridge.config.recipe import (
    MegatronFolder,
    Recipe,
    StartingPoint,
    starting_checkpoints,
)
from megatron_bridge.config.sections.custom_model import CustomModelConfig
from megatron_bridge.config.sections.model import ModelConfig
from megatron_bridge.config.sections.moe import EXPERT
from megatron_bridge.config.sections.transformers_model import TransformersModelConfig, read_model
from megatron_bridge.core.run import ExportFormat
from megatron_bridge.core.shapes import EXPERT_BIAS, parameter_shapes
from megatron_bridge.core.split_linear import Merges, adapter_tensors
from megatron_bridge.engine.model.model import Model
from megatron_bridge.errors import InputError, some_of
from megatron_bridge.models.transformers_module import meta_module, weights_of_module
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
    trust_code: bool = False
    """Whether the code that came with a model from the hub may be run."""
    init_from: StartingPoint | None = None
    """Of a run that has yet to write a checkpoint. A stored recipe's path is never followed."""

    @classmethod
    def of_model(cls, model: Model, recipe: Recipe) -> Self:
        return cls(
            recipe=recipe.to_dict(),
            vocab_size=model.vocab_size,
            shapes={name: model.shapes.get(name, ()) for name in sorted(model.weight_names)},
            trained=model.trainable_names,
            patches=model.patches,
            merges=model.merges,
            trust_code=getattr(recipe.model, "trust_code", False),
            init_from=recipe.init_from,
        )

    @cached_property
    def model(self) -> ModelConfig:
        if type(model := read_model(self.recipe["model"])) is CustomModelConfig:
            raise InputError(
                f"transformers and Megatron do not know the model that {model.family} builds. "
                "Use the checkpoint in `eval` or with init_from, or read its tensors."
            )
        return model

    @property
    def as_module(self) -> TransformersModelConfig | None:
        """The settings of a model that trained as transformers' own module."""
        if not isinstance(model := self.model, TransformersModelConfig):
            return None
        return model.model_copy(update={"trust_code": self.trust_code})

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
        """Refuses a model whose export would compute something else."""
        if format == "megatron":
            self._check_megatron(ignore_patches)
        elif settings := self.as_module:
            module = meta_module(settings, self.vocab_size)
            shapes = {name: tuple(each.shape) for name, each in weights_of_module(module).items()}
            buffers = shapes.keys() - dict(module.named_parameters())
            self._check_equals(shapes, type(module).__name__, ignore_patches, buffers)
        else:
            self.weight_map(ignore_patches)
        if format == "peft":
            self._check_peft()

    def weight_map(self, ignore_patches: bool) -> WeightMap:
        """For a model of a family. It makes the checks of `check`."""
        self._check_own_layers("transformers", ignore_patches)
        found = WeightMap(self.model, self.vocab_size)
        buffers = {name for name in found.shapes if name.endswith(EXPERT_BIAS)}
        their_model = f"transformers' {found.family.model_class}"
        if self.model.layers and (
            odd := found.shapes.keys() ^ (self.shapes.keys() - self.adapter_names)
        ):
            raise InputError(
                f"a class in model.layers has other weights than {their_model}: "
                f"{some_of(sorted(odd))}. Use the checkpoint in `eval` or with init_from."
            )
        self._check_equals(found.shapes, their_model, ignore_patches, buffers)
        return found

    def _check_megatron(self, ignore_patches: bool) -> None:
        model = self.model
        if model.is_encoder or not model.is_built_in or model.traits.layers:
            raise InputError(
                f"Megatron's GPTModel is no model of the family {model.family}. {USE_HUGGINGFACE}"
            )
        parts = {
            "experts (model.moe)": model.moe,
            "multi_latent_attention": model.multi_latent_attention,
            "norm_placement": model.norm_placement != "pre",
            "qk_layernorm_across_heads": model.qk_layernorm_across_heads,
            "add_bias_linear for only one branch": model.has_attention_bias != model.has_mlp_bias,
        }
        for part, is_used in parts.items():
            if is_used:
                raise InputError(
                    f"a model with {part} cannot be converted for Megatron. {USE_HUGGINGFACE}"
                )
        self._check_own_layers("Megatron", ignore_patches)
        plain = parameter_shapes(model.model_copy(update={"layers": None}), self.vocab_size)
        self._check_equals(plain, "Megatron's GPTModel", ignore_patches)

    def _check_own_layers(self, program: str, ignore_patches: bool) -> None:
        own = self.model.layers.given() if self.model.layers else {}
        if own and not ignore_patches:
            raise InputError(
                f"{program} would run without the class in model.layers.{min(own)}. If that "
                "computes the same, set the option ignore_patches (--ignore-patches). Otherwise, "
                "use the checkpoint in `eval` or with init_from."
            )

    def _check_equals(
        self,
        plain: Mapping[str, Shape],
        their_model: str,
        ignore_patches: bool,
        buffers: Collection[str] = (),
    ) -> None:
        advice = "Use the checkpoint with the hook that patches it, in `eval` or with init_from."
        known = {*plain, *self.adapter_names}
        if extra := [name for name in self.shapes if name not in known]:
            raise InputError(
                f"{their_model} has no place for {some_of(extra)}. {advice} "
                "To be exported, an adapter must call SplitLinear.declare_merge."
            )
        differing = [name for name, shape in plain.items() if self.shapes.get(name) != shape]
        if lost := [name for name in differing if name not in buffers or name not in self.shapes]:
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
            if model.is_built_in and EXPERT.search(f"{layer}."):
                raise InputError(
                    f"transformers stacks a layer's experts, so peft has no module for {layer}. "
                    f"{USE_HUGGINGFACE} Or train adapters on other targets."
                )
        if not (model.pretrained and model.load_weights) or _is_another_base(self.init_from):
            raise InputError(
                "an adapter needs its base, and this run did not start from the weights of a "
                f"model.pretrained. {USE_HUGGINGFACE}"
            )
        if self.vocab_size != (model.pretrained_vocab_size or self.vocab_size):
            raise InputError(
                f"an adapter would lose the added tokens' embeddings. {USE_HUGGINGFACE}"
            )
        if getattr(model, "options", None):
            raise InputError(
                f"an adapter would lose the changes in model.options. {USE_HUGGINGFACE}"
            )
        if lost := [name for name in self.trained if name not in adapters]:
            raise InputError(
                f"an adapter would lose the training of {some_of(lost)}. {USE_HUGGINGFACE}"
            )


def _is_another_base(init_from: StartingPoint | None) -> bool:
    """A checkpoint with adapters may still have the pretrained base, which the export checks."""
    for start in starting_checkpoints(init_from):
        with suppress(InputError):  # a resumed run no longer needs it
            return not listing.open_newest(start)[1].patches
    return isinstance(init_from, MegatronFolder)
