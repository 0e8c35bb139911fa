"""Reads a run's folder. The run may be going on, or have been killed in the middle of a line."""

import csv
import json
import math
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from megatron_bridge.config.errors import InputError
from megatron_bridge.config.secrets import public_settings
from megatron_bridge.config.text import open_text

Series = tuple["array[float]", "array[float]"]


@dataclass(frozen=True)
class RunRecords:
    folder: Path
    status: dict[str, Any]
    settings: dict[str, str]
    """The recipe, by dotted keys, without secrets."""
    curves: dict[str, Series]
    last: dict[str, float]
    """The latest value of each metric."""
    evaluations: list[dict[str, float]]
    history: list[dict[str, Any]]
    stages: dict[int, dict[str, float]]
    """Seconds by rank and by phase or hook."""
    trace: dict[str, Any] | None


def read_run(folder: Path, x_axis: str) -> RunRecords:
    if not any((folder / name).is_file() for name in ("status.json", "metrics.jsonl")):
        raise InputError(f"{folder} holds no run. Give a recipe's run_dir.")
    curves: dict[str, Series] = defaultdict(lambda: (array("d"), array("d")))
    last, evaluations = dict[str, float](), []
    for line in _objects(folder / "metrics.jsonl"):
        numbers = {name: value for name, value in line.items() if _is_number(value)}
        for name, value in numbers.items() if x_axis in numbers else ():
            curves[name][0].append(numbers[x_axis])
            curves[name][1].append(value)
        if "step" in numbers and any(map(is_evaluation, numbers)):
            evaluations.append(
                {k: v for k, v in numbers.items() if k == "step" or is_evaluation(k)}
            )
        last |= numbers
    history = [
        line
        for line in _objects(folder / "history.jsonl")
        if _is_number(line.get("time")) and _is_number(line.get("step")) and "event" in line
    ]
    traces = sorted(folder.glob("traces/pipeline_step_*.json"), reverse=True)
    return RunRecords(
        folder=folder,
        status=_object(folder / "status.json"),
        settings=_settings(folder / "recipe.yaml"),
        curves=dict(curves),
        last=last,
        evaluations=evaluations,
        history=history,
        stages=_stages(folder / "timing.csv"),
        trace=next((each for each in map(_object, traces) if "traceEvents" in each), None),
    )


def is_evaluation(name: str) -> bool:
    return name.startswith(("val/", "test/", "train_eval/"))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e300 and math.isfinite(value)


def _lines(path: Path) -> Iterator[str]:
    if path.is_file():
        with open_text(path) as file:
            yield from file


def _objects(path: Path) -> Iterator[dict[str, Any]]:
    for line in _lines(path):
        with suppress(ValueError):
            if isinstance(value := json.loads(line), dict):
                yield value


def _object(path: Path) -> dict[str, Any]:
    with suppress(ValueError, TypeError):
        return dict(json.loads("".join(_lines(path))))
    return {}


def _settings(path: Path) -> dict[str, str]:
    with suppress(yaml.YAMLError):
        if isinstance(values := yaml.safe_load("".join(_lines(path))), dict):
            return {key: str(value) for key, value in public_settings(values).items()}
    return {}


def _stages(path: Path) -> dict[int, dict[str, float]]:
    stages: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for row in csv.DictReader(_lines(path)):
        with suppress(KeyError, TypeError, ValueError, AttributeError):
            name = "hook " * (row["kind"] == "hook") + row["name"].removeprefix("'")
            if (seconds := float(row["seconds"])) > 0:
                stages[int(row["rank"])][name] += seconds
    return dict(stages)
