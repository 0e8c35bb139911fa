"""PyTorch's profiler, Nsight Systems and CUDA memory snapshots, for some steps on some ranks."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.units import Count, PositiveCount, Steps
from megatron_bridge.core import events
from megatron_bridge.core.hook import Hook, Names
from megatron_bridge.core.run import Ranks, Run
from megatron_bridge.errors import InputError, RecipeError
from megatron_bridge.storage.links import make_subfolder
from megatron_bridge.storage.scratch import scratch_beside

_log = logging.getLogger(__name__)


class Recording:
    """One rank's active profilers during one window of steps, and the files that they write."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._first_step = self._last_step = run.progress.step
        self._tools = ExitStack()
        self._ranges: list[ExitStack] = []
        self._range: Callable[[str], AbstractContextManager[Any]] = nullcontext
        self._tools.enter_context(run.around_passes(self._pass))

    def start_torch(self, **options: Any) -> None:
        from torch.profiler import ProfilerActivity, profile, record_function

        activities = [ProfilerActivity.CPU]
        if self._run.device.type == "cuda":
            activities.append(ProfilerActivity.CUDA)
        profiler = profile(activities=activities, **options)
        profiler.start()
        self._tools.callback(self._write, "profile", ".json", profiler.export_chrome_trace)
        self._tools.callback(profiler.stop)
        self._range = record_function

    def start_nsys(self, shapes: bool) -> None:
        import torch

        # Unsynchronised, the capture would include the previous step and miss the last kernels.
        torch.cuda.synchronize()
        self._tools.enter_context(torch.cuda.profiler.profile())
        self._tools.callback(torch.cuda.synchronize)
        if shapes:
            self._tools.enter_context(torch.autograd.profiler.emit_nvtx(record_shapes=True))
        self._range = torch.cuda.nvtx.range

    def start_memory_history(self, entries: int) -> None:
        from torch.cuda import memory

        memory._record_memory_history(stacks="python", max_entries=entries, clear_history=True)
        self._tools.callback(memory._record_memory_history, None)
        self._tools.callback(self._write, "memory", ".pickle", memory._dump_snapshot)

    def enter_step(self, step: int) -> None:
        self._last_step = step
        self.enter(f"step {step}")

    def enter(self, label: str) -> None:
        self._ranges.append(ExitStack())
        self._ranges[-1].enter_context(self._range(label))

    def leave(self) -> None:
        if self._ranges:
            self._ranges.pop().close()

    def finish(self) -> None:
        """Stop the tools in reverse order and write their files, even if one of them fails."""
        with self._tools:
            while self._ranges:  # an error leaves them open
                self.leave()

    @contextmanager
    def _pass(self, direction: str, microbatch: int, chunk: int) -> Iterator[None]:
        label = f"{direction} {microbatch}"
        self.enter(f"{label}, chunk {chunk}" if self._run.ranks.vpp_size > 1 else label)
        yield
        self.leave()

    def _write(self, kind: str, suffix: str, export: Callable[[str], object]) -> None:
        folder = self._run.directory / "traces"
        steps = f"{self._first_step:08d}-{self._last_step:08d}"
        stem = f"{kind}_steps_{steps}_rank_{self._run.ranks.rank}"
        # After a rollback or a restart, the same steps come again.
        path, take = folder / f"{stem}{suffix}", 1
        while path.exists():
            take += 1
            path = folder / f"{stem}_take_{take}{suffix}"
        try:
            make_subfolder(folder)
            with scratch_beside(path) as partial:
                export(str(partial))
                partial.replace(path)
        except OSError as error:
            _log.warning("Could not write %s: %s", path, error)
        else:
            _log.info("Wrote %s", path)


_RankList = Annotated[
    tuple[Count, ...],
    Field(min_length=1),
    BeforeValidator(lambda value: (value,) if isinstance(value, int) else value),
]


class Profiler(Hook):
    """Profile some steps with the PyTorch profiler or Nsight Systems (nsys), into `traces/`."""

    needs_every_step = True

    before: Names = ("history",)
    """Names of hooks that must run after this one. The default keeps `history` from counting the
    writing of a trace as training time."""
    steps: Steps = Steps.parse("10-11")
    """The steps to profile, such as `10` or `"10-12, 500"`, with both ends included. A range that
    the run will not reach gets a warning."""
    ranks: _RankList | Literal["all"] = (0,)
    """The ranks to profile. A rank that does not exist is an error, or on a resume a warning."""
    tool: Literal["torch", "nsys"] | None = "torch"
    """`torch` is torch.profiler. `nsys` marks the capture ranges for a job that runs under Nsight
    Systems. With null, only memory snapshots are taken."""
    shapes: bool = False
    """Record each operator's input shapes. With `nsys` this adds an NVTX range per operator."""
    stacks: bool = False
    """Record Python call stacks. With `torch` only."""
    memory: bool = False
    """Record each operator's allocations. With `torch` only."""
    memory_snapshot: bool = False
    """Also write a CUDA memory snapshot with the allocation history of the profiled steps, for
    pytorch.org/memory_viz. It is written even after a failure."""
    snapshot_entries: PositiveCount = 100_000
    """How many of the latest allocations and frees a snapshot keeps."""

    _step: int | None = None
    """The latest step of the open window, also on ranks that do not record it."""
    _recording: Recording | None = None

    def records_on(self, ranks: Ranks) -> bool:
        """Whether this rank records."""
        return self.ranks == "all" or ranks.rank in self.ranks

    def recipe_problems(self, recipe: Recipe) -> Iterable[str]:
        if self.tool is None and not self.memory_snapshot:
            yield "there is nothing to record. Set tool or memory_snapshot."
        for option in ("stacks", "memory"):
            if getattr(self, option) and self.tool != "torch":
                yield f"{option} is an option of PyTorch's profiler. Remove it, or set tool: torch."
        if self.shapes and self.tool is None:
            yield "shapes needs a tool. Remove it, or set tool: torch."
        if recipe.device == "cpu":
            yield from self._problems_on_a_cpu()

    def on_setup(self, event: events.Setup) -> None:
        if event.run.device.type != "cuda" and (problems := list(self._problems_on_a_cpu())):
            raise RecipeError(*problems)

    def on_train_start(self, event: events.TrainStart) -> None:
        run, size = event.run, event.run.ranks.world_size
        notes = list(self._missed_windows(run))
        if self.ranks != "all" and max(self.ranks) >= size:
            notes.append(f"there is no rank {max(self.ranks)} among {size}. Ranks count from 0.")
            if not event.resumed:  # a run that is back on fewer ranks should go on
                raise InputError(notes[-1])
        if run.ranks.is_main:
            for note in notes:
                _log.warning("The profiler: %s", note)

    def on_step_start(self, event: events.StepStart) -> None:
        if self._step is not None and event.step != self._step + 1:  # a rollback
            self._end_window(event.run)
        if event.step not in self.steps:
            return
        if self._step is None and self.records_on(event.run.ranks):
            self._recording = Recording(event.run)
            self._start(self._recording)
        self._step = event.step
        if self._recording:
            self._recording.enter_step(event.step)

    def on_phase_start(self, event: events.PhaseStart) -> None:
        if self._recording:
            self._recording.enter(event.name)

    def on_phase_end(self, event: events.PhaseEnd) -> None:
        if self._recording:
            self._recording.leave()

    def on_step_end(self, event: events.StepEnd) -> None:
        if self._step is None:
            return
        if self._recording:
            self._recording.leave()
        if not any(event.step in each[:-1] for each in self.steps.windows):
            self._end_window(event.run)

    def on_last_step(self, event: events.LastStep) -> None:
        if self._step is not None:
            self._end_window(event.run)

    def on_failure(self, event: events.Event) -> None:
        self._finish_recording()

    on_train_end = on_failure  # Ctrl-C emits no Failure

    def _start(self, recording: Recording) -> None:
        if self.tool == "torch":
            recording.start_torch(
                record_shapes=self.shapes, with_stack=self.stacks, profile_memory=self.memory
            )
        elif self.tool == "nsys":
            recording.start_nsys(self.shapes)
        # Last, so that it is written first: a failing job may not live to write the trace too.
        if self.memory_snapshot:
            recording.start_memory_history(self.snapshot_entries)

    def _end_window(self, run: Run) -> None:
        """A collective: all ranks wait in the phase `trace`, since writing can take very long."""
        run.emit(events.PhaseStart, name="trace")
        self._finish_recording()
        run.gather(None)
        run.emit(events.PhaseEnd, name="trace")

    def _finish_recording(self) -> None:
        recording = self._recording
        self._recording = self._step = None
        if recording:
            recording.finish()

    def _problems_on_a_cpu(self) -> Iterator[str]:
        if self.tool == "nsys":
            yield "tool: nsys needs CUDA. On a CPU, use tool: torch."
        if self.memory_snapshot:
            yield "memory_snapshot needs CUDA. On a CPU, use memory: true."

    def _missed_windows(self, run: Run) -> Iterator[str]:
        step, last = run.progress.step, run.progress.total_steps
        if late := tuple(each for each in self.steps.windows if each[0] > last):
            yield f"the run ends at step {last}, so it will not record steps {Steps(late)}."
        if all(each[-1] <= step for each in self.steps.windows):
            yield f"the run resumes after step {step}, so it will not record steps {self.steps}."
