"""Computes the coordinates of the page's line charts and bars, which the template draws."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from megatron_bridge.report.records import Series

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 380, 210, 52, 368, 8, 188
_MAX_POINTS, _MAX_DOTS = 300, 40


@dataclass(frozen=True)
class Curve:
    run: int
    line: str
    band: str
    """A polygon of the minima and maxima, where each point of the line averages several values."""
    dots: list[tuple[float, float, str]]


@dataclass(frozen=True)
class Fork:
    """Where a run branched, in the unit of the x axis, and its parent's index if that is drawn."""

    x: float
    parent: int | None
    tip: str


@dataclass(frozen=True)
class Chart:
    title: str
    curves: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    is_logarithmic: bool
    marks: list[tuple[int, float, str]]
    """Each branch, the position of its branch point, and a tooltip."""


def short(value: float, digits: int = 4) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if 1e15 > abs(value) >= max(size, 1e4):
            return f"{value / size:.{digits}g}{suffix}"
    return f"{value:.{digits}g}"


def duration(seconds: float) -> str:
    for size, unit in ((86400, "d"), (3600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.3g} s" if seconds >= 1 or not seconds else f"{seconds * 1000:.3g} ms"


def line_chart(
    title: str, by_run: Mapping[int, Series], x_end: float, forks: Mapping[int, Fork]
) -> Chart:
    series = {run: (np.array(xs), np.array(ys)) for run, (xs, ys) in by_run.items()}
    values = np.concatenate([ys for _, ys in series.values()])
    # One spike must not flatten all the rest.
    is_logarithmic = bool(values.min() > 0 and values.max() > 20 * np.median(values))
    scale: Any = np.log10 if is_logarithmic else np.asarray
    low, high = float(scale(values.min())), float(scale(values.max()))
    is_flat = high - low <= 1e-9 * abs(high)
    margin = 0.05 * (abs(high) if is_flat else high - low) or 1
    low, high = low - margin, high + margin
    x_end = x_end or 1

    def x_of(xs: Any) -> Any:
        return np.round(LEFT + np.asarray(xs) / x_end * (RIGHT - LEFT), 1)

    def y_of(ys: Any) -> Any:
        return np.round(BOTTOM - (scale(ys) - low) / (high - low) * (BOTTOM - TOP), 1)

    def points(xs: Any, ys: Any) -> str:
        return " ".join(f"{x},{y}" for x, y in zip(x_of(xs), y_of(ys), strict=True))

    curves = []
    bins = {run: _bins(xs, ys) for run, (xs, ys) in series.items()}
    drawn = {run: (middles, scale(means)) for run, (_, middles, means) in bins.items()}
    for run, (xs, ys) in series.items():
        starts, middles, means = bins[run]
        band, dots = "", []
        if len(starts) < len(xs):
            least, most = (pick.reduceat(ys, starts) for pick in (np.minimum, np.maximum))
            band = f"{points(middles, most)} {points(middles[::-1], least[::-1])}"
        if len(xs) <= _MAX_DOTS:
            dots = [
                (x_of(x), y_of(y), f"{short(x)}: {short(y, 6)}")
                for x, y in zip(xs, ys, strict=True)
            ]
        line = points(middles, means)
        if joint := _joint(run, drawn, forks):
            line = f"{points([joint[0]], [10 ** joint[1] if is_logarithmic else joint[1]])} {line}"
        curves.append(Curve(run, line, band, dots))
    y_ticks = _ticks(low, high, min_step=1 if is_logarithmic else 0)
    if is_logarithmic:
        y_ticks = [10.0**each for each in y_ticks]
    return Chart(
        title,
        curves,
        [(x_of(each), short(each)) for each in _ticks(0, x_end, min_step=1)],
        [(y_of(each), short(each)) for each in y_ticks],
        is_logarithmic,
        [(run, x_of(fork.x), fork.tip) for run, fork in forks.items() if run in series],
    )


def _bins(xs: Any, ys: Any) -> tuple[Any, Any, Any]:
    """The index at which each bin starts, and its mean x and y."""
    starts = np.unique(np.linspace(0, len(xs), _MAX_POINTS, endpoint=False).astype(int))
    counts = np.diff([*starts, len(xs)])
    return starts, np.add.reduceat(xs, starts) / counts, np.add.reduceat(ys, starts) / counts


def _joint(
    run: int, drawn: Mapping[int, tuple[Any, Any]], forks: Mapping[int, Fork]
) -> tuple[float, float] | None:
    """Where a branch leaves its parent's line. If that begins later, the next ancestor's counts."""
    x = drawn[run][0][0]
    for _ in forks:  # records may form a circle
        if (fork := forks.get(run)) is None or fork.parent is None:
            break
        run, x = fork.parent, min(x, fork.x)
        if run in drawn and drawn[run][0][0] <= x:
            xs, ys = drawn[run]
            return min(x, xs[-1]), float(np.interp(x, xs, ys))
    return None


def _ticks(low: float, high: float, min_step: float) -> list[float]:
    """A handful of round numbers."""
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = max(min_step, next(f * power for f in (1, 2, 5, 10) if f * power >= (high - low) / 6))
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


@dataclass(frozen=True)
class Box:
    """One segment of a horizontal bar. Positions are percentages of the bar's width."""

    start: float
    width: float
    kind: str
    label: str
    tip: str


def stacked(seconds: Mapping[str, float], order: Sequence[str]) -> list[Box]:
    """A box's `kind` is its index in `order`, so that a category has one colour in all bars."""
    boxes, start = [], 0.0
    total = sum(seconds.values())
    for place, use in enumerate(order):
        if width := 100 * seconds.get(use, 0) / total:
            tip = f"{use}: {duration(seconds[use])}, {width:.1f}%"
            boxes.append(Box(start, width, str(place), f"{width:.0f}%" if width > 4 else "", tip))
            start += width
    return boxes


def timeline(trace: Mapping[str, Any]) -> tuple[dict[str, list[Box]], float]:
    """One row of boxes per rank from a Chrome trace, and the trace's duration in seconds."""
    found = trace["traceEvents"]
    titles = {each["pid"]: str(each["args"]["name"]) for each in found if each["ph"] == "M"}
    slices = [each for each in found if each["ph"] == "X" and each["name"] != "forward_backward"]
    span = max(each["ts"] + each["dur"] for each in slices)
    rows: dict[str, list[Box]] = {title: [] for title in titles.values()}
    for each in slices:
        width = 100 * each["dur"] / span
        where = each.get("args", {})
        kind = f"{each['cat']} odd" if where.get("chunk", 0) % 2 else str(each["cat"])
        label = str(where.get("microbatch", "")) if width > 1.2 else ""
        tip = f"{each['name']}: {duration(each['dur'] / 1e6)}"
        rows[titles[each["pid"]]].append(Box(100 * each["ts"] / span, width, kind, label, tip))
    return rows, span / 1e6
