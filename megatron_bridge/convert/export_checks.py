"""What a model consists of, and whether an export would lose any of it."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.custom_model import CustomModelConfig, read_model
from megatron_bridge.config.sections.model import ModelConfig
from megatron_bridge.core.run import ExportFormat
from megatron_bridge.core.shapes import parameter_shapes
from megatron_bridge.engine.model.model import Model
from megatron_bridge.errors import InputError, some_of
from megatron_bridge.models.weight_map import Shape, WeightMap

LORA = "lora_a", "lora_b", "lora_scale"
USE_HUGGINGFACE = "Use the format huggingface, which writes the whole model."

_ADAPTABLE = ("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2")


@dataclass(frozen=True, kw_only=True)
class ModelContents:
    """Of a checkpoint, or of a run that is yet to write one."""

    recipe: Mapping[str, Any]
    vocab_size: int
    shapes: Mapping[str, Shape]
    """Of the parameters and buffers. A buffer's does not matter."""
    trained: Collection[str]
    patches: Collection[str]

    @classmethod
    def of_model(cls, model: Model, recipe: Recipe) -> Self:
        return cls(
            recipe=recipe.to_dict(),
            vocab_size=model.vocab_size,
            shapes={name: model.shapes.get(name, ()) for name in sorted(model.weight_names)},
            trained=model.trainable_names,
            patches=model.patches,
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
    def adapted(self) -> list[str]:
        """The modules that have LoRA weights beside their own."""
        modules = dict.fromkeys(name.rpartition(".")[0] for name in self.shapes)
        return [
            module
            for module in modules
            if module.endswith(_ADAPTABLE)
            and all(f"{module}.{key}" in self.shapes for key in ("weight", *LORA))
        ]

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
            self._check_adapter()

    def weight_map(self, ignore_patches: bool) -> WeightMap:
        """Refuses a model that transformers' would not equal."""
        found = WeightMap(self.model, self.vocab_size)
        their_model = f"transformers' {found.architecture.model_class}"
        self._check_equals(found.shapes, their_model, ignore_patches)
        return found

    def _check_equals(
        self, plain: Mapping[str, Shape], their_model: str, ignore_patches: bool
    ) -> None:
        adapted, lora = set(self.adapted), self._lora_names()
        advice = "Use the checkpoint with the hook that patches it, in `eval` or with init_from."
        if extra := [name for name in self.shapes if name not in plain and name not in lora]:
            raise InputError(f"{their_model} has no place for {some_of(extra)}. {advice}")
        if lost := [name for name, shape in plain.items() if self.shapes.get(name) != shape]:
            raise InputError(
                f"a patch removed or resized {some_of(lost)}, which {their_model} needs. {advice}"
            )
        if not ignore_patches and (other := list(Counter(self.patches) - Counter(adapted))):
            raise InputError(
                f"a hook patched {some_of(other)}, and {their_model} would run without that. "
                "If it computes the same, set the option ignore_patches (--ignore-patches)."
            )

    def _check_adapter(self) -> None:
        """Refuses a model that is more than its pretrained base and its LoRA weights."""
        model, lora = self.model, self._lora_names()
        if not lora:
            raise InputError(
                f"the model has no LoRA weights to make an adapter of. {USE_HUGGINGFACE}"
            )
        if not (model.pretrained and model.load_weights) or self.recipe.get("init_from"):
            raise InputError(
                "an adapter needs its base, and this run did not start from the weights of a "
                f"model.pretrained. {USE_HUGGINGFACE}"
            )
        if lost := [name for name in self.trained if name not in lora]:
            raise InputError(
                f"an adapter would lose the training of {some_of(lost)}. {USE_HUGGINGFACE}"
            )

    def _lora_names(self) -> set[str]:
        return {f"{module}.{key}" for module in self.adapted for key in LORA}
