"""Reads a run's logs, and sums up its history. A log may end in the middle of a line."""

import csv
import io
import json
import logging
import math
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_bridge.config.secrets import public_settings, without_secrets
from megatron_bridge.config.yaml_text import parse_yaml, read_yaml
from megatron_bridge.errors import InputError
from megatron_bridge.storage.links import is_inside
from megatron_bridge.storage.locations import Location

Series = tuple["array[float]", "array[float]"]
USEFUL, REPEATED, NOT_RUNNING = "useful training", "steps done again", "not running"
_CATEGORY_NAMES = {"save": "saving", "load": "loading"}

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunRecords:
    status: dict[str, Any]
    settings: dict[str, str]
    """The recipe, by dotted keys, without secrets."""
    curves: dict[str, Series]
    last: dict[str, float]
    """The latest value of each metric."""
    evaluations: list[dict[str, float]]
    texts: dict[str, list[tuple[int, str]]]
    """The steps and texts that were logged under each name."""
    history: list[dict[str, Any]]
    stages: dict[int, dict[str, float]]
    """Seconds by rank and by phase or hook."""
    trace: dict[str, Any] | None


def read_run(folder: Location, x_axis: str) -> RunRecords:
    if not any((folder / name).is_file() for name in ("status.json", "metrics.jsonl")):
        raise InputError(f"{folder} holds no run. Give a recipe's run_dir or remote_dir.")
    curves: dict[str, Series] = defaultdict(lambda: (array("d"), array("d")))
    last: dict[str, float] = {}
    evaluations = []
    for line in _objects(folder / "metrics.jsonl"):
        numbers = {name: value for name, value in line.items() if _is_number(value)}
        if x_axis in numbers:
            for name, value in numbers.items():
                curves[name][0].append(numbers[x_axis])
                curves[name][1].append(value)
        scores = {name: value for name, value in numbers.items() if is_evaluation(name)}
        if scores and "step" in numbers:
            evaluations.append({"step": numbers["step"], **scores})
        last |= numbers
    history = [_public(line) for line in _objects(folder / "history.jsonl") if _is_history(line)]
    return RunRecords(
        status=_public(_object(folder / "status.json")),
        settings=_settings(folder / "recipe.yaml"),
        curves=dict(curves),
        last=last,
        evaluations=evaluations,
        texts=_texts(folder / "texts.jsonl"),
        history=history,
        stages=_stages(folder / "timing.csv"),
        trace=next((each for each in map(_object, _traces(folder)) if "traceEvents" in each), None),
    )


def _traces(folder: Location) -> Sequence[Location]:
    """The newest first."""
    pattern = "traces/pipeline_step_*.json"
    if not isinstance(folder, Path):
        return sorted(folder.glob(pattern), key=lambda p: (len(p.name), p.name), reverse=True)
    traces = [path for path in folder.glob(pattern) if is_inside(path, folder)]
    # By time, not by step, since an abandoned attempt may have reached a later step.
    return sorted(traces, key=lambda path: path.lstat().st_mtime, reverse=True)


def is_evaluation(name: str) -> bool:
    return name.startswith(("val/", "test/", "train_eval/"))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e300 and math.isfinite(value)


def _is_history(line: dict[str, Any]) -> bool:
    seconds = line.get("seconds", {})
    if "event" not in line or not isinstance(seconds, dict):
        return False
    numbers: list[Any] = [line.get("time"), line.get("step"), *seconds.values()]
    return all(_is_number(each) and 0 <= each < 1e11 for each in numbers)


def _public(record: dict[str, Any]) -> dict[str, Any]:
    """Remove secrets from the reason, since an error message may quote a URL with a password."""
    return record | {"reason": without_secrets(str(record.get("reason", "")))}


def is_readable(path: Location) -> bool:
    """A link could copy one of the reader's own files into a page that they then pass on."""
    if isinstance(path, Path) and not is_inside(path, path.parent):
        _log.warning("%s is not a file inside the run's folder, so it is left out.", path)
        return False
    return path.is_file()


def _lines(path: Location) -> Iterator[str]:
    """A node's crash may leave zero bytes or garbage, which must not spoil the other lines."""
    if is_readable(path):
        with suppress(OSError), io.TextIOWrapper(path.open("rb"), "utf-8-sig", "replace") as text:
            yield from (line.replace("\0", "") for line in text)


def _objects(path: Location) -> Iterator[dict[str, Any]]:
    for line in _lines(path):
        with suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(line), dict):
                yield value


def _object(path: Location) -> dict[str, Any]:
    with suppress(ValueError, TypeError, RecursionError):
        return dict(json.loads("".join(_lines(path))))
    return {}


def _settings(path: Location) -> dict[str, str]:
    try:
        values = _read_recipe(path) if is_readable(path) else None
    except InputError as error:
        _log.warning("The recipe is left out of the report: %s", error)
        return {}
    settings = public_settings(values) if isinstance(values, dict) else {}
    return {key: str(value) for key, value in settings.items()}


def _read_recipe(path: Location) -> Any:
    if isinstance(path, Path):
        return read_yaml(path)
    return parse_yaml(path.read_bytes().decode("utf-8-sig", "replace"), str(path))


def _texts(path: Location) -> dict[str, list[tuple[int, str]]]:
    found = defaultdict(list)
    for line in _objects(path):
        match line:
            case {"step": int(step), "texts": dict(texts)}:
                for name, text in texts.items():
                    found[name].append((step, str(text)))
    return dict(found)


def _stages(path: Location) -> dict[int, dict[str, float]]:
    stages: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for row in csv.DictReader(line[:10_000] for line in _lines(path)):
        with suppress(KeyError, TypeError, ValueError, AttributeError):
            prefix = "hook " if row["kind"] == "hook" else ""
            name = prefix + row["name"].removeprefix("'")
            if 0 < (seconds := float(row["seconds"])) < 1e11:
                stages[int(row["rank"])][name] += seconds
    return dict(stages)


def wall_time(history: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Seconds by category. Training is useful (goodput) unless a restart or rollback undid it."""
    spent: dict[str, float] = defaultdict(float, {USEFUL: 0.0})
    kept: list[tuple[int, float]] = []
    before = None
    for line in history:
        seconds = dict(line.get("seconds") or {})
        if line["event"] == "start" and before is not None:
            spent[NOT_RUNNING] += max(0, line["time"] - sum(seconds.values()) - before)
        kept.append((line["step"], seconds.pop("training", 0.0)))
        if line["event"] in ("start", "rollback"):
            spent[REPEATED] += sum(each for step, each in kept if step > line["step"])
            kept = [(step, each) for step, each in kept if step <= line["step"]]
        for use, value in seconds.items():
            spent[_CATEGORY_NAMES.get(use, use)] += value
        before = line["time"]
    spent[USEFUL] = sum(each for _, each in kept)
    return {use: value for use, value in spent.items() if value > 0}


def history_rows(history: Sequence[dict[str, Any]]) -> list[tuple[float, int, str, str]]:
    """The starts, saves, rollbacks and ends, each as (time, step, kind, details)."""
    found: list[tuple[float, int, str, str]] = []
    for number, line in enumerate(history):
        kind, step, details = str(line["event"]), line["step"], str(line.get("reason", ""))
        if kind == "start":
            if number and (last := history[number - 1])["event"] != "end":
                found.append((last["time"], last["step"], "lost", "the job's last sign of life"))
            ranks = line.get("ranks")
            kind = "restart" if number else "start"
            details = "on 1 rank" if ranks == 1 else f"on {ranks} ranks"
        elif kind == "save":
            step = line.get("saved_step", step)
        elif kind == "rollback":
            details = f"from step {line.get('from_step')}: {details}"
        elif kind == "end":
            kind = str(line.get("state"))
        if kind != "alive":
            found.append((line["time"], step, kind, details))
    return found
