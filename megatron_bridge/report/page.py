"""Selects the page's content and renders `page.html`. The template escapes all text."""

import itertools
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jinja2

from megatron_bridge.notices import as_plain_text
from megatron_bridge.report import charts, records
from megatron_bridge.report.lineage import Relative, read_family
from megatron_bridge.report.records import RunRecords, is_evaluation
from megatron_bridge.storage.locations import Location

_HEADLINES = ("loss", "val/loss", "grad_norm", "lr", "tokens_per_second", "data_wait_seconds")
_NOT_CURVES = ("step", "samples", "tokens", "skipped")
_MAX_CHARTS, _MAX_ROWS, _MAX_RANKS = 200, 200, 16
_MAX_TEXTS = 50


def render(folders: Sequence[Location], x_axis: str) -> str:
    family = read_family(folders, x_axis)
    runs = [each.records for each in family]
    names = dict(zip(family, _names([each.location for each in family]), strict=True))
    times = [records.wall_time(run.history) for run in runs]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"short": charts.short, "duration": charts.duration, "date": _date}
    environment.filters["plain"] = as_plain_text
    uses = list(dict.fromkeys([records.USEFUL, *(use for each in times for use in each)]))
    return environment.get_template("page.html").render(
        runs=[
            _describe(names[run], run.records, time, uses) | {"origin": _origin(run, names)}
            for run, time in zip(family, times, strict=True)
        ],
        uses=uses,
        x_axis=x_axis,
        groups=_chart_groups(runs, x_axis, _forks(family, names, x_axis)),
        settings=_settings(runs),
        frame=charts,
    )


def _names(folders: Sequence[Location]) -> list[str]:
    """The folders' paths or URLs without their common parent."""
    texts = [os.path.abspath(each) if isinstance(each, Path) else str(each) for each in folders]
    paths = [text.split("/") for text in texts]
    columns = zip(*(path[:-1] for path in paths), strict=False)
    common = len(list(itertools.takewhile(lambda parts: len(set(parts)) == 1, columns)))
    return ["/".join(path[common:]) for path in paths]


def _origin(run: Relative, names: Mapping[Relative, str]) -> str:
    if run.parent is not None:
        return f"from {names[run.parent]} at step {run.step:,}"
    return run.note if run.step is None else f"branched at step {run.step:,}. {run.note}"


def _forks(
    family: Sequence[Relative], names: Mapping[Relative, str], x_axis: str
) -> dict[int, charts.Fork]:
    forks = {}
    for index, run in enumerate(family):
        if (x := run.branch_point(x_axis)) is not None:
            parent = None if run.parent is None else family.index(run.parent)
            forks[index] = charts.Fork(x, parent, f"{names[run]} branches at step {run.step:,}")
    return forks


def _describe(
    name: str, run: RunRecords, time: dict[str, float], uses: list[str]
) -> dict[str, Any]:
    running = sum(time.values()) - time.get(records.NOT_RUNNING, 0)
    useful = time.get(records.USEFUL, 0)
    columns = [key for key in run.last if is_evaluation(key) and "loss_weight/" not in key]
    return {
        "name": name,
        "status": run.status,
        "last": run.last,
        "wall_time": sum(time.values()),
        "useful": (useful / sum(time.values()), useful / running) if running else None,
        "time_bar": charts.stacked(time, uses) if time else [],
        "stages": _stages(run),
        "timeline": _timeline(run),
        "history": _shortened(records.history_rows(run.history)),
        "evaluation_columns": sorted(columns, key=lambda key: key.count("/"))[:8],
        "evaluations": _shortened(run.evaluations),
        "texts": {name: _shortened(rows, _MAX_TEXTS) for name, rows in run.texts.items()},
    }


def _shortened(rows: Sequence[Any], most: int = _MAX_ROWS) -> dict[str, Any]:
    return {"rows": rows[-most:], "left_out": max(0, len(rows) - most)}


def _stages(run: RunRecords) -> dict[str, Any]:
    """Each rank's time by phase and hook. Those below 0.5% of the total are merged."""
    totals: dict[str, float] = {}
    for seconds in run.stages.values():
        totals |= {name: totals.get(name, 0) + value for name, value in seconds.items()}
    large = [name for name in totals if totals[name] > sum(totals.values()) / 200]
    order = [*sorted(large, key=lambda name: -totals[name])[:9], "the rest"]
    bars = {}
    for rank in sorted(run.stages)[:: max(1, len(run.stages) // _MAX_RANKS)]:
        seconds = run.stages[rank]
        rest = sum(value for name, value in seconds.items() if name not in order)
        shown = {name: value for name, value in seconds.items() if name in order}
        bars[f"rank {rank}"] = charts.stacked(shown | {"the rest": rest}, order)
    return {"order": order, "bars": bars}


def _timeline(run: RunRecords) -> dict[str, Any] | None:
    with suppress(LookupError, TypeError, ValueError, ZeroDivisionError):  # a foreign trace
        if run.trace is not None:
            rows, span = charts.timeline(run.trace)
            facts = run.trace["otherData"]
            bubble = [float(facts["bubble"][name]) for name in ("measured", "theoretical")]
            return {"rows": rows, "span": span, "step": facts["step"], "bubble": bubble}
    return None


def _chart_groups(
    runs: Sequence[RunRecords], x_axis: str, forks: Mapping[int, charts.Fork]
) -> dict[str, list[charts.Chart]]:
    """The headline charts under the key "", and the others grouped by their metrics' prefixes."""
    names = dict.fromkeys(name for run in runs for name in run.curves if name not in _NOT_CURVES)
    first = [name for name in _HEADLINES if name in names]
    x_end = max((max(run.curves[x_axis][0]) for run in runs if run.curves), default=1)
    x_end = max([x_end, *(fork.x for fork in forks.values())])
    groups: dict[str, list[charts.Chart]] = {}
    for name in first + [name for name in names if name not in first]:
        prefix = name.partition("/")[0] if "/" in name else "other metrics"
        group = groups.setdefault("" if name in first else prefix or "/", [])
        if len(group) < _MAX_CHARTS:
            by_run = {i: run.curves[name] for i, run in enumerate(runs) if name in run.curves}
            group.append(charts.line_chart(name, by_run, x_end, forks))
    return groups


def _settings(runs: Sequence[RunRecords]) -> dict[str, list[str]]:
    """The recipe's keys and values. For several runs, only the keys that differ."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    rows = {key: [run.settings.get(key, "") for run in runs] for key in keys}
    return {key: row for key, row in rows.items() if len(runs) == 1 or len(set(row)) > 1}


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S")
