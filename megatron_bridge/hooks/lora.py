"""LoRA, low-rank adaptation (Hu et al., 2021), for parameter-efficient fine-tuning (PEFT)."""

from __future__ import annotations

import functools
import re
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from megatron_bridge.config.sections.base import Probability
from megatron_bridge.config.sections.transformers_model import TransformersModelConfig
from megatron_bridge.config.units import PositiveCount
from megatron_bridge.core import events
from megatron_bridge.core.hook import Hook, Names
from megatron_bridge.core.names import unmatched
from megatron_bridge.core.run import Run
from megatron_bridge.errors import InputError, RecipeError

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

    from megatron_bridge.core.split_linear import SplitLinear

_USUAL_TARGETS = ("*.linear_qkv", "*.linear_proj", "*.linear_fc1", "*.linear_fc2")


class LoRA(Hook):
    """Freeze the model, and train low-rank adapters (LoRA) on its linear layers.

    Each target computes `base(x) + scale * x @ lora_a.T @ lora_b.T`. The new tensors are added to
    the target layer itself, so the existing parameters keep their names.
    """

    rank: PositiveCount = 8
    """The rank of the low-rank update, which peft calls `r`."""
    alpha: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 16.0
    """The update is scaled by `alpha / rank`. peft calls this `lora_alpha`."""
    dropout: Probability = 0.0
    """The probability of dropout on an adapter's input."""
    targets: Annotated[Names, Field(min_length=1)] = _USUAL_TARGETS
    """Globs of the layers to adapt: Megatron's linear layers, or any `torch.nn.Linear`. Not the
    embedding or the output layer. In a model with other names for them, the default is every linear
    layer in its layers.
    """
    train: Names = ()
    """Globs of the base model's parameters to train as well."""
    after: Names = ("finetune",)

    _unchecked: list[Module] | None = None

    def scale(self) -> float:
        """The factor that multiplies an adapter's output."""
        return self.alpha / self.rank

    def initial_factors(self, linear: SplitLinear) -> tuple[Tensor, Tensor]:
        """The initial, unsharded `lora_a` (drawn as in peft) and `lora_b` (zero)."""
        import torch

        bound = linear.in_features**-0.5
        lora_a = torch.empty(self.rank, linear.in_features).uniform_(-bound, bound)
        return lora_a, torch.zeros(linear.out_features, self.rank)

    def add_parameters(self, linear: SplitLinear) -> None:
        """Add the adapter's tensors to a target layer."""
        import torch

        module = linear.module
        lora_a, lora_b = self.initial_factors(linear)
        module.lora_a = linear.parameter(lora_a, in_axis=1)
        module.lora_b = linear.parameter(lora_b, out_axis=0)
        module.register_buffer("lora_scale", torch.tensor(self.scale(), dtype=torch.float32))

    def adapted_output(self, linear: SplitLinear, inputs: Tensor, output: Tensor) -> Tensor:
        """The adapted layer's output. It must use every new parameter, for `overlap_grad_reduce`.

        To be exported, a subclass that overrides this calls `declare_merge` in `add_parameters`.
        """
        module = linear.module
        # Only `rank` values per token are all-reduced, in column- and row-parallel layers alike.
        narrow = linear.sum_over_inputs(linear.dropout(inputs, self.dropout) @ module.lora_a.T)
        # Scaled by a Python float: CUDA would round the buffer to the activations' precision.
        update: Tensor = linear.share_with_outputs(narrow * self.scale()) @ module.lora_b.T
        return output + update

    def on_model_built(self, event: events.ModelBuilt) -> None:
        self._unchecked = []
        with event.all_or_nothing():
            problems = []
            try:
                event.patch(self._targets(event), self._adapt, uses_all_parameters=True)
            except RecipeError as error:
                problems += [f"targets: {each}" for each in error.problems]
            names = event.run.parameter_shapes
            problems += [f"train: {each}" for each in unmatched(self.train, names, "parameter")]
            if problems:
                raise RecipeError(*problems)
        event.freeze_base()
        for pattern in self.train:
            event.train(pattern)

    def on_checkpoint_loaded(self, event: events.CheckpointLoaded) -> None:
        self._check_loaded_scale(event.run)

    def on_train_start(self, event: events.TrainStart) -> None:
        self._check_loaded_scale(event.run)

    def on_eval_start(self, event: events.EvalStart) -> None:
        self._check_loaded_scale(event.run)

    def state_dict(self) -> dict[str, Any]:
        """The options from which `eval` rebuilds this hook. A subclass needs its own code."""
        options = {"rank": self.rank, "alpha": self.alpha, "targets": list(self.targets)}
        return {"built_in_options": options} if type(self) is LoRA else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The recipe's options apply, and the stored tensors must fit them."""

    def _targets(self, event: events.ModelBuilt) -> tuple[str, ...]:
        model = event.run.recipe.model
        has_other_names = model.multi_latent_attention or model.parts
        is_module = isinstance(model, TransformersModelConfig)
        if self.targets != _USUAL_TARGETS or not (has_other_names or is_module):
            return self.targets
        names = (re.sub(r"\.\d+\.", ".*.", name) for name in event.linear_layers())
        if not (patterns := tuple(dict.fromkeys(names))):
            raise RecipeError(
                "the model's layers have no torch.nn.Linear to adapt. Remove this hook."
            )
        return patterns

    def _adapt(self, module: Module) -> Module:
        from megatron_bridge.core.split_linear import SplitLinear

        linear = SplitLinear(module)
        if hasattr(module, "lora_a"):
            raise InputError("it has an adapter already. Give each LoRA hook its own targets.")
        if type(module).__name__ == "NonDynamicallyQuantizableLinear":
            raise InputError("torch's MultiheadAttention never calls it. Choose other targets.")
        self.add_parameters(linear)
        if type(self).adapted_output is LoRA.adapted_output:
            linear.declare_merge(weight="weight + lora_scale * (lora_b @ lora_a)")
        else:
            linear.declare_merge()  # so that the tensors' names do not imply LoRA's formula
        linear.adapt(functools.partial(self.adapted_output, linear))
        self._unchecked = [*(self._unchecked or ()), module]
        return module

    def _check_loaded_scale(self, run: Run) -> None:
        """A collective. Trained adapters would compute something else at another scale."""
        import torch

        if self._unchecked is None:
            return
        mine = {float(module.get_buffer("lora_scale")) for module in self._unchecked}
        self._unchecked = None
        wanted = float(torch.tensor(self.scale(), dtype=torch.float32))
        if others := set[float]().union(*run.gather(mine)) - {wanted}:
            stored = min(others)
            raise InputError(
                f"the checkpoint's adapters were trained at the scale {stored:.7g}, but alpha "
                f"{self.alpha:g} gives {wanted:.7g}. "
                f"Set alpha back to {self.alpha * stored / wanted:.6g}."
            )
