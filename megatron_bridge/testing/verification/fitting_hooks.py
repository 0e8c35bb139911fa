"""Fits a run's hooks to a trial of a few steps, which must leave no trace."""

from collections.abc import Collection, Mapping

from megatron_bridge import hooks as built_in
from megatron_bridge.config.units import Interval
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.precision import LowPrecision
from megatron_bridge.testing.verification.shrinking import is_kept

_INTERVAL = Interval(3)
_EVALUATION_SAMPLES = 6  # no multiple of the batch, so that hooks meet the rows that pad one

# These act on clocks, signals and the screen, or write beyond the run's folder.
_OUTWARD = (
    built_in.Console,
    built_in.ExitConditions,
    built_in.Export,
    built_in.FaultInjection,
    built_in.History,
    built_in.PipelineTrace,
    built_in.Preemption,
    built_in.Profiler,
    built_in.Stragglers,
    built_in.Timing,
)


def left_out(hooks: Mapping[str, Hook], keep: Collection[str], in_fp32: bool = False) -> list[str]:
    """A subclass is the user's code and stays, unless it would report to a server."""
    return [
        name
        for name, hook in hooks.items()
        if isinstance(hook, built_in.Watchdog)  # a trial has its own
        or (in_fp32 and isinstance(hook, built_in.QuantizationStatistics))
        or (
            (type(hook) in _OUTWARD or isinstance(hook, built_in.Tracker))
            and not is_kept(f"hooks.{name}", keep)
        )
    ]


def fit_to_trial(name: str, hook: Hook, keep: Collection[str], in_fp32: bool) -> None:
    changes: dict[str, object] = {
        key: _INTERVAL
        for key in type(hook).model_fields
        if isinstance(value := getattr(hook, key), Interval) and not _is_short(value)
    }
    if isinstance(hook, built_in.Evaluation):
        changes["samples"] = _EVALUATION_SAMPLES
    changes = {k: v for k, v in changes.items() if not is_kept(f"hooks.{name}.{k}", keep)}
    if isinstance(hook, built_in.Checkpoint):
        changes["background"] = False  # or the clock decides when CheckpointSaved comes
    if isinstance(hook, built_in.Export):
        changes["path"] = None  # the user's is for the real model
    if isinstance(hook, built_in.MixedPrecision):
        changes |= _precision(hook, in_fp32)
    for key, value in changes.items():
        setattr(hook, key, value)


def _is_short(interval: Interval) -> bool:
    return interval.unit == "steps" and interval.amount <= _INTERVAL.amount


def _precision(hook: built_in.MixedPrecision, in_fp32: bool) -> dict[str, object]:
    if in_fp32:
        return {"dtype": "fp32", **dict(LowPrecision())}
    return {"backend": "emulated" if hook.fp8 or hook.fp4 else None, "quantized_params": False}
