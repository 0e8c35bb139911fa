"""From a run's history to what its wall time was spent on, and a list of what happened."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

USEFUL, REPEATED, NOT_RUNNING = "useful training", "steps done again", "not running"
_NAMES = {"save": "saving", "load": "loading"}


def wall_time(history: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Training counts as useful unless a later start or rollback went back before it."""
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
            spent[_NAMES.get(use, use)] += value
        before = line["time"]
    spent[USEFUL] = sum(each for _, each in kept)
    return {use: value for use, value in spent.items() if value > 0}


def happenings(history: Sequence[dict[str, Any]]) -> list[tuple[float, int, str, str]]:
    """Each as its time, its step, its kind and its details."""
    found: list[tuple[float, int, str, str]] = []
    for number, line in enumerate(history):
        kind, step, details = str(line["event"]), line["step"], str(line.get("reason", ""))
        if kind == "start":
            if number and (last := history[number - 1])["event"] != "end":
                found.append((last["time"], last["step"], "lost", "the job's last sign of life"))
            ranks = line.get("ranks")
            kind, details = (
                "restart" if number else "start",
                f"on {ranks} rank" + "s" * (ranks != 1),
            )
        elif kind == "save":
            step = line.get("saved_step", step)
        elif kind == "rollback":
            details = f"from step {line.get('from_step')}: {details}"
        elif kind == "end":
            kind = str(line.get("state"))
        if kind != "alive":
            found.append((line["time"], step, kind, details))
    return found
