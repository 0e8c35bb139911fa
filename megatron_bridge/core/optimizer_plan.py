"""Which optimizer, learning-rate multiplier and weight decay each parameter has. Needs no torch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from megatron_bridge.config.sections.optimizer import ADAM_KEYS, OptimizerConfig
from megatron_bridge.core.matrices import is_hidden_matrix
from megatron_bridge.core.names import matching
from megatron_bridge.errors import InputError, RecipeError

if TYPE_CHECKING:
    import torch

LRDecay = Callable[[float], float]


@dataclass(frozen=True, eq=False)
class OptimizerChoice:
    """An optimizer class, with the arguments that one part of the recipe gives it."""

    key: str
    """That part of the recipe: `optimizer`, or a group such as `optimizer.groups.0`."""
    label: str
    """Identifies the class in a checkpoint, wherever its file has moved."""
    kind: type[torch.optim.Optimizer] | None
    """None for the built-in AdamW, so that a recipe can be checked without importing torch."""
    arguments: Mapping[str, Any]
    is_elementwise: bool
    takes_hidden_matrices_only: bool = False
    doubts: tuple[str, ...] = ()
    """About options that only the constructor's `**kwargs` takes, and that look misspelt."""

    @property
    def is_fused_adamw(self) -> bool:
        return self.kind is None and self.is_elementwise

    @property
    def stores_moments(self) -> bool:
        """Whether all its state is the two moments and the step, as in the first release."""
        return self.is_fused_adamw and not self.arguments.get("amsgrad")


@dataclass(frozen=True)
class ParameterSettings:
    choice: OptimizerChoice
    lr_mult: float
    weight_decay: float
    has_default_decay: bool
    """Whether `weight_decay` is the recipe's top-level one."""


@dataclass(frozen=True)
class OptimizerPlan:
    config: OptimizerConfig
    default: OptimizerChoice
    of_groups: tuple[OptimizerChoice, ...]
    adamw: OptimizerChoice
    """For the parameters that a class such as Muon leaves."""
    lr_decay: LRDecay | None
    """The function that `scheduler.lr_decay_style` names, if it names one."""

    @property
    def choices(self) -> list[OptimizerChoice]:
        return list(dict.fromkeys([self.default, *self.of_groups]))

    def unused_settings(self, choices: Collection[OptimizerChoice]) -> Iterator[str]:
        """Warnings about the top-level keys that do not reach these classes."""
        config = self.config
        for key in sorted(config.model_fields_set.intersection(ADAM_KEYS)):
            if not any(key in choice.arguments for choice in choices):
                yield f"optimizer.{key}: no optimizer of this run takes it. Set it to null."
        decays = config.weight_decay or any(group.weight_decay for group in config.groups)
        for choice in choices:
            yield from (f"{choice.key}.options.{each}" for each in choice.doubts)
            if "lr" not in choice.arguments:
                yield f"{choice.key}: {choice.label} takes no lr, so it follows no schedule."
            if decays and "weight_decay" not in choice.arguments:
                yield f"{choice.key}: {choice.label} takes no weight_decay, so it applies none."

    def settings(
        self, shapes: Mapping[str, tuple[int, ...]], vocab_size: int
    ) -> dict[str, ParameterSettings]:
        """For all parameters, frozen ones too, since a group may match those alone."""
        numbers: dict[str, int] = {}
        for number, group in reversed(list(enumerate(self.config.groups))):
            try:
                numbers |= dict.fromkeys(matching(group.match, shapes, "parameter"), number)
            except InputError as error:
                raise RecipeError(f"optimizer.groups.{number}.match: {error}") from None
        settings = {}
        for name, shape in shapes.items():
            choice, lr_mult, decay = self.default, 1.0, None if len(shape) > 1 else 0.0
            if name in numbers:
                choice, group = self.of_groups[numbers[name]], self.config.groups[numbers[name]]
                lr_mult = group.lr_mult
                decay = decay if group.weight_decay is None else group.weight_decay
            if choice.takes_hidden_matrices_only and not is_hidden_matrix(name, shape, vocab_size):
                choice = self.adamw
            settings[name] = ParameterSettings(
                choice, lr_mult, self.config.weight_decay if decay is None else decay, decay is None
            )
        served = {n for name, n in numbers.items() if settings[name].choice is self.of_groups[n]}
        for number in sorted(set(numbers.values()) - served):
            choice, group = self.of_groups[number], self.config.groups[number]
            if group.name or group.options:
                raise RecipeError(
                    f"optimizer.groups.{number}: {choice.label} takes only hidden matrices, and "
                    "this group has none. For an embedding or the output layer, name "
                    "torch.optim:Muon."
                )
        return settings


def changed_classes(
    stored: Mapping[str, str], settings: Mapping[str, ParameterSettings]
) -> Iterator[str]:
    """One line for each pair of an old and a new class. `stored` has each parameter's label."""
    changed: dict[tuple[str, str], list[str]] = {}
    for name, was in stored.items():
        if name in settings and (now := settings[name].choice.label) != was:
            changed.setdefault((was, now), []).append(name)
    for (was, now), (first, *others) in changed.items():
        more = f" and {len(others):,} more" if others else ""
        yield f"the optimizer of {first}{more}: {was} -> {now}"


def labels_to_store(settings: Mapping[str, ParameterSettings]) -> dict[str, tuple[str, ...]]:
    """The parameters of each class. Empty if the built-in AdamW has them all."""
    names: dict[str, list[str]] = {}
    for name, each in settings.items():
        names.setdefault(each.choice.label, []).append(name)
    is_plain = all(each.choice.stores_moments for each in settings.values())
    return {} if is_plain else {label: tuple(each) for label, each in names.items()}
