"""A language-model trainer on Megatron-Core whose loop emits typed events.

The public API is the `__all__` of this package and of `events`, `hooks`, `losses` and `testing`,
with those classes' members that have no underscore. Every other module is internal.

Importing this package is instant: each name loads when first used, and torch when a run starts.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from megatron_bridge import events
    from megatron_bridge.config.recipe import Recipe
    from megatron_bridge.config.references import Code
    from megatron_bridge.config.sections.base import Split
    from megatron_bridge.config.units import Interval, Steps
    from megatron_bridge.convert.export import export_checkpoint
    from megatron_bridge.convert.generation import generate_text
    from megatron_bridge.core.batch import Batch
    from megatron_bridge.core.bus import HookError
    from megatron_bridge.core.hook import Hook
    from megatron_bridge.core.model_context import ModelContext
    from megatron_bridge.core.parameter_state import ParameterState
    from megatron_bridge.core.precision import DType, Precision
    from megatron_bridge.core.progress import Progress, Rollback, SavedCheckpoint, Source
    from megatron_bridge.core.run import (
        Activity,
        ExportFormat,
        Ranks,
        Reduction,
        Run,
        State,
        TrainingPass,
    )
    from megatron_bridge.core.split_linear import SplitLinear
    from megatron_bridge.errors import InputError, RecipeError, SaveError
    from megatron_bridge.placement import Placement
    from megatron_bridge.training.evaluation.checkpoint import evaluate_checkpoint
    from megatron_bridge.training.result import Result
    from megatron_bridge.training.trainer import Trainer

__version__ = "0.1.0"

_EXPORTS = {
    "config.recipe": ["Recipe"],
    "config.references": ["Code"],
    "config.sections.base": ["Split"],
    "config.units": ["Interval", "Steps"],
    "convert.export": ["export_checkpoint"],
    "convert.generation": ["generate_text"],
    "core.batch": ["Batch"],
    "core.bus": ["HookError"],
    "core.hook": ["Hook"],
    "core.model_context": ["ModelContext"],
    "core.parameter_state": ["ParameterState"],
    "core.precision": ["DType", "Precision"],
    "core.progress": ["Progress", "Rollback", "SavedCheckpoint", "Source"],
    "core.run": ["Activity", "ExportFormat", "Ranks", "Reduction", "Run", "State", "TrainingPass"],
    "core.split_linear": ["SplitLinear"],
    "errors": ["InputError", "RecipeError", "SaveError"],
    "placement": ["Placement"],
    "training.evaluation.checkpoint": ["evaluate_checkpoint"],
    "training.result": ["Result"],
    "training.trainer": ["Trainer"],
}

__all__ = [
    "Activity",
    "Batch",
    "Code",
    "DType",
    "ExportFormat",
    "Hook",
    "HookError",
    "InputError",
    "Interval",
    "ModelContext",
    "ParameterState",
    "Placement",
    "Precision",
    "Progress",
    "Ranks",
    "Recipe",
    "RecipeError",
    "Reduction",
    "Result",
    "Rollback",
    "Run",
    "SaveError",
    "SavedCheckpoint",
    "Source",
    "Split",
    "SplitLinear",
    "State",
    "Steps",
    "Trainer",
    "TrainingPass",
    "evaluate_checkpoint",
    "events",
    "export_checkpoint",
    "generate_text",
]

if not TYPE_CHECKING:  # a visible __getattr__ would hide misspelt imports from type checkers

    def __getattr__(name: str) -> object:
        if name == "events":
            return importlib.import_module(f"{__name__}.events")
        for module, names in _EXPORTS.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
