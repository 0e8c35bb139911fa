"""Buffers the values that hooks log, and reduces them to one number a metric."""

import math
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple, get_args

import numpy as np
import torch

from megatron_bridge.core.run import Reduction
from megatron_bridge.errors import InputError

Number = float | torch.Tensor

_REDUCTIONS = get_args(Reduction)
_EXTREMES: dict[str, np.ufunc] = {"max": np.maximum, "min": np.minimum}
_LOOPS_OWN_METRICS = {
    "step",
    "samples",
    "tokens",
    "batch_size",
    "loss",
    "lr",
    "grad_norm",
    "skipped",
    "tokens_per_second",
    "data_wait_seconds",
    "val/loss",
    "test/loss",
    "train_eval/loss",
}


def check_metric_name(name: str) -> None:
    if not (isinstance(name, str) and name):
        raise InputError(f'log takes a name and then a value: log("x", 1), not {name!r:.40}.')
    if name in _LOOPS_OWN_METRICS:
        raise InputError(f"the loop reports {name!r} itself. Log under another name.")


class MetricKey(NamedTuple):
    name: str
    reduce: Reduction

    @property
    def is_extreme(self) -> bool:
        return self.reduce in _EXTREMES


@dataclass(slots=True)
class Tally:
    """A partial reduction of a metric, to which more values and other tallies can be added."""

    reduce: Reduction
    total: float = 0.0
    weight: float = 0.0

    def add(self, value: float, weight: float) -> None:
        if weight == 0:
            return
        total = value * value if self.reduce in ("rms", "norm") else value
        self.join(total * weight if self.reduce in ("mean", "rms") else total, weight)

    @property
    def value(self) -> float:
        value = self.total / self.weight if self.reduce in ("mean", "rms") else self.total
        return math.sqrt(value) if self.reduce in ("rms", "norm") else value

    def join(self, total: float, weight: float) -> None:
        if self.reduce not in _EXTREMES:
            self.total += total
        else:
            self.total = float(_EXTREMES[self.reduce](self.total, total)) if self.weight else total
        self.weight += weight


class MetricBuffer:
    """What this rank has logged since the ranks last exchanged."""

    def __init__(self) -> None:
        self._entries: list[tuple[MetricKey, Number, Number]] = []
        self._prefix = ""

    def add(self, name: str, value: Number, reduce: Reduction, weight: Number) -> None:
        if reduce not in _REDUCTIONS:
            raise InputError(f"reduce must be one of {', '.join(_REDUCTIONS)}, not {reduce!r}.")
        split, slash, _ = self._prefix.partition("/")  # `val/x` must not become `val/val/x`
        key = MetricKey(self._prefix + name.removeprefix(split + slash), reduce)
        self._entries.append((key, _number(name, value), _number(name, weight)))

    @contextmanager
    def prefixed(self, prefix: str) -> Iterator[None]:
        self._prefix = prefix
        try:
            yield
        finally:
            self._prefix = ""

    def drain(self) -> dict[MetricKey, Tally]:
        entries, self._entries = self._entries, []
        return _tally(entries)

    def drain_extremes(self, known: Container[MetricKey]) -> dict[MetricKey, Tally]:
        """Only the values of the known metrics whose maximum or minimum is wanted."""
        entries, self._entries = self._entries, []
        taken: list[tuple[MetricKey, Number, Number]] = []
        for entry in entries:
            (taken if entry[0].is_extreme and entry[0] in known else self._entries).append(entry)
        return _tally(taken)


def _tally(entries: list[tuple[MetricKey, Number, Number]]) -> dict[MetricKey, Tally]:
    numbers = _read([number for entry in entries for number in entry[1:]])
    tallies: dict[MetricKey, Tally] = {}
    for (key, _, _), value, weight in zip(entries, numbers[0::2], numbers[1::2], strict=True):
        if key not in tallies:
            tallies[key] = Tally(key.reduce)
        tallies[key].add(value, weight)
    return tallies


def _number(name: str, value: object) -> Number:
    if isinstance(value, torch.Tensor):
        if value.numel() == 1:
            return value.detach().reshape(()).to(torch.float64, copy=True)  # the hook may reuse it
        shown = f"a tensor of shape {tuple(value.shape)}"
    elif isinstance(value, Real | np.bool_):
        return float(value)
    else:
        shown = repr(value)
    raise InputError(f"the metric {name!r} takes one number at a time, not {shown}.")


def _read(numbers: list[Number]) -> list[float]:
    """Converts the tensors to floats, with one device-to-host copy for each device."""
    tensors = [each for each in numbers if isinstance(each, torch.Tensor)]
    values = {
        device: iter(torch.stack([each for each in tensors if each.device == device]).tolist())
        for device in {each.device for each in tensors}
    }
    return [next(values[n.device]) if isinstance(n, torch.Tensor) else n for n in numbers]
