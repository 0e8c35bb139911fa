"""A language-model trainer on Megatron-Core whose loop emits typed events.

The public API is the `__all__` of this package and of `events`, `hooks`, `losses` and `testing`,
with those classes' members that have no underscore. Every other module is internal.

Importing this package is instant: each name loads when first used, and torch when a run starts.
"""

import importlib
from itertools import chain
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from megatron_bridge import events as events
    from megatron_bridge.config.recipe import Recipe as Recipe
    from megatron_bridge.config.references import Code as Code
    from megatron_bridge.config.sections.base import Split as Split
    from megatron_bridge.config.units import Interval as Interval
    from megatron_bridge.config.units import Steps as Steps
    from megatron_bridge.convert.export import export_checkpoint as export_checkpoint
    from megatron_bridge.convert.generation import generate_text as generate_text
    from megatron_bridge.core.batch import Batch as Batch
    from megatron_bridge.core.bus import HookError as HookError
    from megatron_bridge.core.hook import Hook as Hook
    from megatron_bridge.core.model_context import ModelContext as ModelContext
    from megatron_bridge.core.parameter_state import ParameterState as ParameterState
    from megatron_bridge.core.precision import DType as DType
    from megatron_bridge.core.precision import Precision as Precision
    from megatron_bridge.core.progress import Progress as Progress
    from megatron_bridge.core.progress import Rollback as Rollback
    from megatron_bridge.core.progress import SavedCheckpoint as SavedCheckpoint
    from megatron_bridge.core.progress import Source as Source
    from megatron_bridge.core.run import Activity as Activity
    from megatron_bridge.core.run import ExportFormat as ExportFormat
    from megatron_bridge.core.run import Ranks as Ranks
    from megatron_bridge.core.run import Reduction as Reduction
    from megatron_bridge.core.run import Run as Run
    from megatron_bridge.core.run import State as State
    from megatron_bridge.core.run import TrainingPass as TrainingPass
    from megatron_bridge.core.split_linear import SplitLinear as SplitLinear
    from megatron_bridge.errors import InputError as InputError
    from megatron_bridge.errors import RecipeError as RecipeError
    from megatron_bridge.errors import SaveError as SaveError
    from megatron_bridge.placement import Placement as Placement
    from megatron_bridge.training.evaluation.checkpoint import (
        evaluate_checkpoint as evaluate_checkpoint,
    )
    from megatron_bridge.training.result import Result as Result
    from megatron_bridge.training.trainer import Trainer as Trainer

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

if not TYPE_CHECKING:  # a visible __getattr__ would hide misspelt imports from type checkers
    __all__ = sorted(["events", *chain.from_iterable(_EXPORTS.values())])

    def __getattr__(name: str) -> object:
        if name == "events":
            return importlib.import_module(f"{__name__}.events")
        for module, names in _EXPORTS.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
