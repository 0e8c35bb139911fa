"""The geometry of the page's figures. The template draws them as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from megatron_bridge.report.records import Series

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 380, 210, 52, 368, 8, 188
_MOST_POINTS, _MOST_DOTS = 300, 40


@dataclass(frozen=True)
class Curve:
    run: int
    line: str
    band: str
    """From the least to the most of the values that each point of the line is the mean of."""
    dots: list[tuple[float, float, str]]


@dataclass(frozen=True)
class Chart:
    title: str
    curves: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    is_logarithmic: bool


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


def line_chart(title: str, by_run: Mapping[int, Series], x_end: float) -> Chart:
    series = {run: (np.array(xs), np.array(ys)) for run, (xs, ys) in by_run.items()}
    values = np.concatenate([ys for _, ys in series.values()])
    # One spike must not flatten all the rest.
    is_logarithmic = bool(values.min() > 0 and values.max() > 20 * np.median(values))
    scale: Any = np.log10 if is_logarithmic else np.asarray
    low, high = float(scale(values.min())), float(scale(values.max()))
    margin = (high - low) * 0.05 if high - low > 1e-9 * abs(high) else abs(high) * 0.05 or 1
    low, high, x_end = low - margin, high + margin, x_end or 1

    def x_of(xs: Any) -> Any:
        return np.round(LEFT + np.asarray(xs) / x_end * (RIGHT - LEFT), 1)

    def y_of(ys: Any) -> Any:
        return np.round(BOTTOM - (scale(ys) - low) / (high - low) * (BOTTOM - TOP), 1)

    def points(xs: Any, ys: Any) -> str:
        return " ".join(f"{x},{y}" for x, y in zip(x_of(xs), y_of(ys), strict=True))

    curves = []
    for run, (xs, ys) in series.items():
        starts = np.unique(np.linspace(0, len(xs), _MOST_POINTS, endpoint=False).astype(int))
        counts, band, dots = np.diff([*starts, len(xs)]), "", []
        middles, means = (np.add.reduceat(each, starts) / counts for each in (xs, ys))
        if len(starts) < len(xs):
            least, most = (pick.reduceat(ys, starts) for pick in (np.minimum, np.maximum))
            band = f"{points(middles, most)} {points(middles[::-1], least[::-1])}"
        if len(xs) <= _MOST_DOTS:
            dots = [
                (x_of(x), y_of(y), f"{short(x)}: {short(y, 6)}")
                for x, y in zip(xs, ys, strict=True)
            ]
        curves.append(Curve(run, points(middles, means), band, dots))
    y_ticks = _ticks(low, high, least_step=float(is_logarithmic))
    y_ticks = [10**each for each in y_ticks] if is_logarithmic else y_ticks
    return Chart(
        title,
        curves,
        [(x_of(each), short(each)) for each in _ticks(0, x_end, least_step=1)],
        [(y_of(each), short(each)) for each in y_ticks],
        is_logarithmic,
    )


def _ticks(low: float, high: float, least_step: float) -> list[float]:
    """A handful of round numbers."""
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = max(least_step, next(f * power for f in (1, 2, 5, 10) if f * power >= (high - low) / 6))
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


@dataclass(frozen=True)
class Box:
    """A part of a bar, in percent of its width."""

    start: float
    width: float
    kind: str
    label: str
    tip: str


def stacked(seconds: Mapping[str, float], order: Sequence[str]) -> list[Box]:
    """A box's kind is its place in `order`, so that a use has one colour in all bars."""
    boxes, start, total = [], 0.0, sum(seconds.values())
    for place, use in enumerate(order):
        if width := 100 * seconds.get(use, 0) / total:
            tip = f"{use}: {duration(seconds[use])}, {width:.1f}%"
            boxes.append(Box(start, width, str(place), f"{width:.0f}%" * (width > 4), tip))
            start += width
    return boxes


def timeline(trace: Mapping[str, Any]) -> tuple[dict[str, list[Box]], float]:
    """A row a rank, and the seconds that the rows span."""
    found = trace["traceEvents"]
    titles = {each["pid"]: str(each["args"]["name"]) for each in found if each["ph"] == "M"}
    slices = [each for each in found if each["ph"] == "X" and each["name"] != "forward_backward"]
    span = max(each["ts"] + each["dur"] for each in slices)
    rows: dict[str, list[Box]] = {title: [] for title in titles.values()}
    for each in slices:
        width, where = 100 * each["dur"] / span, each.get("args", {})
        kind = str(each["cat"]) + " odd" * (where.get("chunk", 0) % 2)
        label = str(where.get("microbatch", "")) * (width > 1.2)
        tip = f"{each['name']}: {duration(each['dur'] / 1e6)}"
        rows[titles[each["pid"]]].append(Box(100 * each["ts"] / span, width, kind, label, tip))
    return rows, span / 1e6
