"""The built-in hooks. They use only the public API, and are designed to be subclassed.

Import them from here: the modules inside are internal.
"""

from collections.abc import Mapping

from megatron_bridge.core.hook import Hook
from megatron_bridge.hooks.checkpoint import Checkpoint
from megatron_bridge.hooks.ema import EMA
from megatron_bridge.hooks.evaluation import Evaluation
from megatron_bridge.hooks.exit_conditions import ExitConditions
from megatron_bridge.hooks.export import Export
from megatron_bridge.hooks.fault_tolerance.fault_injection import FaultInjection
from megatron_bridge.hooks.fault_tolerance.preemption import Preemption
from megatron_bridge.hooks.fault_tolerance.spike_guard import SpikeGuard
from megatron_bridge.hooks.fault_tolerance.watchdog import Watchdog
from megatron_bridge.hooks.finetune import FineTune, Patch
from megatron_bridge.hooks.lora import LoRA
from megatron_bridge.hooks.metrics.console import Console
from megatron_bridge.hooks.metrics.history import History
from megatron_bridge.hooks.metrics.layer_statistics import LayerStatistics, QuantizationStatistics
from megatron_bridge.hooks.metrics.metrics_file import MetricsFile
from megatron_bridge.hooks.metrics.source_metrics import SourceMetrics
from megatron_bridge.hooks.mixed_precision import MixedPrecision
from megatron_bridge.hooks.multiple_choice.hook import MultipleChoice
from megatron_bridge.hooks.multiple_choice.tasks import MultipleChoiceTask
from megatron_bridge.hooks.plateau import EarlyStopping, ReduceOnPlateau
from megatron_bridge.hooks.profiling.pipeline_trace import PipelineTrace
from megatron_bridge.hooks.profiling.profiler import Profiler
from megatron_bridge.hooks.profiling.stragglers import Stragglers
from megatron_bridge.hooks.profiling.timing import Timing
from megatron_bridge.hooks.samples import Samples
from megatron_bridge.hooks.sequence_length_warmup import SequenceLengthWarmup
from megatron_bridge.hooks.signals import Signals
from megatron_bridge.hooks.trackers.base import Tracker
from megatron_bridge.hooks.trackers.mlflow import MLflow
from megatron_bridge.hooks.trackers.records import Point, Position, TrackedRun
from megatron_bridge.hooks.trackers.tensorboard import TensorBoard
from megatron_bridge.hooks.trackers.wandb import WandB

BUILT_IN: Mapping[str, type[Hook]] = {
    "console": Console,
    "metrics_file": MetricsFile,
    "history": History,
    "evaluation": Evaluation,
    "samples": Samples,
    "multiple_choice": MultipleChoice,
    "source_metrics": SourceMetrics,
    "checkpoint": Checkpoint,
    "mixed_precision": MixedPrecision,
    "ema": EMA,
    "sequence_length_warmup": SequenceLengthWarmup,
    "finetune": FineTune,
    "lora": LoRA,
    "export": Export,
    "preemption": Preemption,
    "exit_conditions": ExitConditions,
    "signals": Signals,
    "watchdog": Watchdog,
    "stragglers": Stragglers,
    "spike_guard": SpikeGuard,
    "early_stopping": EarlyStopping,
    "reduce_on_plateau": ReduceOnPlateau,
    "fault_injection": FaultInjection,
    "tensorboard": TensorBoard,
    "mlflow": MLflow,
    "wandb": WandB,
    "timing": Timing,
    "pipeline_trace": PipelineTrace,
    "profiler": Profiler,
    "layer_statistics": LayerStatistics,
    "quantization_statistics": QuantizationStatistics,
}
"""The built-in hooks, by their keys in a recipe."""

__all__ = [
    "EMA",
    "Checkpoint",
    "Console",
    "EarlyStopping",
    "Evaluation",
    "ExitConditions",
    "Export",
    "FaultInjection",
    "FineTune",
    "History",
    "LayerStatistics",
    "LoRA",
    "MLflow",
    "MetricsFile",
    "MixedPrecision",
    "MultipleChoice",
    "MultipleChoiceTask",
    "Patch",
    "PipelineTrace",
    "Point",
    "Position",
    "Preemption",
    "Profiler",
    "QuantizationStatistics",
    "ReduceOnPlateau",
    "Samples",
    "SequenceLengthWarmup",
    "Signals",
    "SourceMetrics",
    "SpikeGuard",
    "Stragglers",
    "TensorBoard",
    "Timing",
    "TrackedRun",
    "Tracker",
    "WandB",
    "Watchdog",
]
