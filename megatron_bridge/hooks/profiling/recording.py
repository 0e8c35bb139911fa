"""One rank's profilers during one window of steps, and the files that they leave."""

import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from megatron_bridge.core.run import Run

_log = logging.getLogger(__name__)


class Recording:
    def __init__(self, run: Run) -> None:
        self._run, self._first_step = run, run.progress.step
        self._last_step = self._first_step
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

        # Without the waits, the capture would have the step before and miss the last kernels.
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
        """Stops and writes, the last tool first. One that fails does not keep the others on."""
        with self._tools:
            while self._ranges:  # an error leaves them open
                self.leave()

    @contextmanager
    def _pass(self, direction: str, microbatch: int, chunk: int) -> Iterator[None]:
        self.enter(
            f"{direction} {microbatch}" + f", chunk {chunk}" * (self._run.ranks.vpp_size > 1)
        )
        yield
        self.leave()

    def _write(self, kind: str, suffix: str, export: Callable[[str], object]) -> None:
        folder = self._run.directory / "traces"
        steps = f"{self._first_step:08d}-{self._last_step:08d}"
        stem = f"{kind}_steps_{steps}_rank_{self._run.ranks.rank}"
        # After a rollback or a restart, the same steps come again.
        stems = itertools.chain([stem], (f"{stem}_take_{n}" for n in itertools.count(2)))
        path = next(path for each in stems if not (path := folder / f"{each}{suffix}").exists())
        partial = path.with_suffix(".partial")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            export(str(partial))
            partial.replace(path)
        except OSError as error:
            _log.warning("Could not write %s: %s", path, error)
        else:
            _log.info("Wrote %s", path)
