"""A timeline of the pipeline's passes on all ranks, for Perfetto."""

import json
import logging
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from megatron_bridge.config.units import PositiveCount, Steps
from megatron_bridge.core import events
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.run import Ranks, Run
from megatron_bridge.hooks.profiling import clock
from megatron_bridge.storage.links import make_subfolder
from megatron_bridge.storage.scratch import scratch_beside

_log = logging.getLogger(__name__)


class TraceSlice(NamedTuple):
    name: str
    microbatch: int | None
    chunk: int | None
    start: Any
    end: Any = None


class PipelineTrace(Hook):
    """Write a timeline of all ranks' forward and backward passes, and log the pipeline bubble.

    The files are `traces/pipeline_step_N.json`, for Perfetto.
    """

    needs_every_step = True

    steps: Steps = Steps.parse("3-4")
    """The steps to trace, such as `10` or `"10-12, 500"`. A job's first steps are slower."""
    replicas: PositiveCount = 1
    """How many of the data-parallel replicas to show."""

    _origin: clock.Mark = None
    _open: list[TraceSlice] = []  # noqa: RUF012
    _closed: list[TraceSlice] = []  # noqa: RUF012

    def on_step_start(self, event: events.StepStart) -> None:
        self._origin = None
        self._open, self._closed = [], []
        if event.step in self.steps:
            # Clocks differ between machines, so each rank counts from a barrier. It takes two:
            # ranks that slept for different lengths of time leave the first one unevenly.
            event.run.gather(None)
            event.run.gather(None)
            self._origin = clock.mark(event.run)

    def on_phase_start(self, event: events.PhaseStart) -> None:
        self._begin(event.run, event.name, None, None)

    def on_forward_start(self, event: events.ForwardStart) -> None:
        self._begin(event.run, "forward", event.microbatch, event.chunk)

    def on_backward_start(self, event: events.BackwardStart) -> None:
        self._begin(event.run, "backward", event.microbatch, event.chunk)

    def on_phase_end(self, event: events.Event) -> None:
        if self._origin is not None:
            self._closed.append(self._open.pop()._replace(end=clock.mark(event.run)))

    on_forward_end = on_backward_end = on_phase_end

    def on_step_end(self, event: events.StepEnd) -> None:
        run, origin = event.run, self._origin
        if origin is None:
            return
        self._origin = None
        slices = [
            each._replace(
                start=clock.seconds_between(origin, each.start),
                end=clock.seconds_between(origin, each.end),
            )
            for each in self._closed
        ]
        is_shown = run.ranks.dp_rank < self.replicas
        timelines = run.gather((run.ranks, slices) if is_shown else None)
        if run.ranks.is_main:
            self._write(run, event.step, [each for each in timelines if each is not None])

    def _begin(self, run: Run, name: str, microbatch: int | None, chunk: int | None) -> None:
        if self._origin is not None:
            self._open.append(TraceSlice(name, microbatch, chunk, clock.mark(run)))

    def _write(
        self, run: Run, step: int, timelines: Sequence[tuple[Ranks, list[TraceSlice]]]
    ) -> None:
        passes = [[each for each in slices if each.chunk is not None] for _, slices in timelines]
        together = [each for own in passes for each in own]
        span = max(each.end for each in together) - min(each.start for each in together)
        busy = statistics.fmean(sum(each.end - each.start for each in own) for own in passes)
        idle_slots = run.ranks.pp_size - 1
        forwards = len(passes[0]) // 2
        bubble = {"measured": 1 - busy / span, "theoretical": idle_slots / (forwards + idle_slots)}
        for name, share in bubble.items():
            run.log(f"bubble/{name}", share)
        trace = {
            "traceEvents": [each for timeline in timelines for each in _trace_events(*timeline)],
            "displayTimeUnit": "ms",
            "otherData": {"step": step, "bubble": bubble},
        }
        path = run.directory / "traces" / f"pipeline_step_{step:08d}.json"
        try:
            make_subfolder(path.parent)
            with scratch_beside(path) as partial:
                partial.write_text(json.dumps(trace))
                partial.replace(path)
        except OSError as error:
            _log.warning("Cannot write %s (%s).", path, error)
            return
        shares = (100 * share for share in bubble.values())
        _log.info("Wrote %s. The bubble is %.1f%%, and in theory %.1f%%.", path, *shares)


def _trace_events(ranks: Ranks, slices: list[TraceSlice]) -> list[dict[str, Any]]:
    """One rank's slices in Chrome's JSON trace format."""
    place = {"pid": ranks.rank, "tid": ranks.rank}
    title = f"rank {ranks.rank} (pp {ranks.pp_rank}, tp {ranks.tp_rank}, dp {ranks.dp_rank})"
    found: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "args": {"name": title}} | place
    ]
    for name, microbatch, chunk, start, end in sorted(slices, key=lambda each: each.start):
        described: dict[str, Any] = {"cat": "phase", "name": name}
        if chunk is not None:
            label = f"{name} {microbatch}"
            if ranks.vpp_size > 1:
                label += f", chunk {chunk}"
            described = {
                "cat": name,
                "name": label,
                "args": {"microbatch": microbatch, "chunk": chunk},
            }
        found.append({"ph": "X", "ts": start * 1e6, "dur": (end - start) * 1e6} | described | place)
    return found
