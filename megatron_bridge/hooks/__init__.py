"""The built-in hooks. They use the same public API as anybody's, and are made to be subclassed."""

from collections.abc import Mapping

from megatron_bridge.core.hook import Hook
from megatron_bridge.hooks.checkpoint import Checkpoint
from megatron_bridge.hooks.console import Console
from megatron_bridge.hooks.ema import EMA
from megatron_bridge.hooks.evaluation import Evaluation
from megatron_bridge.hooks.metrics_file import MetricsFile
from megatron_bridge.hooks.mixed_precision import MixedPrecision

BUILT_IN: Mapping[str, type[Hook]] = {
    "console": Console,
    "metrics_file": MetricsFile,
    "evaluation": Evaluation,
    "checkpoint": Checkpoint,
    "mixed_precision": MixedPrecision,
    "ema": EMA,
}
"""By their keys in a recipe."""

__all__ = [
    "BUILT_IN",
    "EMA",
    "Checkpoint",
    "Console",
    "Evaluation",
    "MetricsFile",
    "MixedPrecision",
]
