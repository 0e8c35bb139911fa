"""How long an asynchronous checkpoint save stalls training, and its memory cost. Linux only.

python benchmarks/checkpoint.py [--remote] [key=value ...]

--remote also saves to an S3 server that it starts on loopback, and prints both results.
"""

import functools
import os
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import torch

from megatron_bridge import Hook, Placement, Recipe, Trainer, events
from megatron_bridge.launch.local import run_local

sys.path.append(str(Path(__file__).parents[1] / "tests"))

SAVES = 6
OVERRIDES = [each for each in sys.argv[1:] if each != "--remote"]
SETTINGS = [
    "model={num_layers: 9, hidden_size: 1024, ffn_hidden_size: 2816, num_attention_heads: 16}",
    "model={num_query_groups: 4, seq_length: 32}",
    "train={train_iters: 10k, global_batch_size: 1, micro_batch_size: 1}",
    "hooks={console: false, evaluation: false, checkpoint: false}",
]


def memory(field: str) -> int:
    line = next(x for x in Path("/proc/self/status").read_text().splitlines() if field in x)
    return int(line.split()[1]) * 1024


class TimesSaves(Hook):
    """Alternates three steps without a save with one save, and times the steps and the saves.

    A stall is two gaps between steps: where the save begins, and where it is announced and deleted.
    """

    _stalls: list[float] = []  # noqa: RUF012
    _commit_times: list[float] = []  # noqa: RUF012
    _steps: dict[bool, list[float]] = {False: [], True: []}  # noqa: RUF012
    _quiet_steps: int = -2
    _is_saving: bool = False
    _is_stalled: bool = False
    _step_ended: float = 0.0

    def on_train_start(self, event: events.TrainStart) -> None:
        event.run.expect_saves()  # as the checkpoint hook does

    def on_step_start(self, event: events.StepStart) -> None:
        self._step_began = time.perf_counter()
        if self._is_stalled:
            self._stalls[-1] += self._step_began - self._step_ended
        self._is_stalled = False

    def on_step_end(self, event: events.StepEnd) -> None:
        self._steps[self._is_saving].append(time.perf_counter() - self._step_began)
        self._peak = memory("VmHWM")
        if not self._is_saving:
            self._quiet_steps += 1
        if self._quiet_steps == 3:
            self._quiet_steps, self._is_saving, self._is_stalled = 0, True, True
            event.run.request_save()
            self._stalls.append(0.0)
            self._save_began = time.perf_counter()
        self._step_ended = time.perf_counter()

    def on_checkpoint_saved(self, event: events.CheckpointSaved) -> None:
        self._commit_times.append(time.perf_counter() - self._save_began)
        self._is_saving, self._is_stalled = False, True
        if len(self._commit_times) <= SAVES:
            event.run.request_delete(event.run.checkpoints[-1])
        else:  # one more than is timed, since measuring it stalls the run
            self._size = sum(path.stat().st_size for path in event.path.glob("*.bin"))
            self._device = event.run.device
            self._stalls.pop()
            event.run.request_stop("measured")


def plain_copy(size: int, device: torch.device) -> float:
    """The seconds for one flat copy of `size` bytes into host memory that is already paged in."""
    times = []
    source = torch.ones(size // 4, device=device)
    target = torch.zeros(size // 4, pin_memory=source.is_cuda)
    for _ in range(9):
        began = time.perf_counter()
        target.copy_(source)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def fit(hook: Hook, *overrides: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        recipe = Recipe.load("tiny", [f"run_dir={folder}", *SETTINGS, *OVERRIDES, *overrides])
        Trainer(recipe, [hook]).fit()


def peak_without_saves(_: Placement) -> int:
    fit(Hook(), "train.train_iters=20")
    return memory("VmHWM")


def with_saves(overrides: list[str], _: Placement) -> tuple[TimesSaves, float]:
    fit(timer := TimesSaves(), *overrides)
    return timer, plain_copy(timer._size, timer._device)


def measure(place: str, peak: int, *overrides: str) -> None:
    timer, copy = run_local(functools.partial(with_saves, list(overrides)), 1)[0]
    extra, size = timer._peak - peak, timer._size
    first, later = timer._stalls[0], statistics.median(timer._stalls[1:])
    quiet, busy = (statistics.median(timer._steps[saving]) for saving in (False, True))
    print(f"{place}:")
    print(f"state        {timer._size / 12e6:.0f}M parameters, {timer._size / 1e6:.0f} MB")
    print(f"first save   {first:.3f} s, {first / copy:.2f} x a plain copy")
    spread = f"{min(timer._stalls[1:]):.3f} to {max(timer._stalls[1:]):.3f}"
    print(f"later saves  {later:.3f} s ({spread}), {later / copy:.2f} x a plain copy")
    print(f"memory       {extra / size:.3f} x the state, {(extra - size) / 1e6:+.0f} MB")
    print(f"committed    {statistics.median(timer._commit_times):.1f} s after the request")
    print(f"a step       {quiet:.2f} s, and {busy:.2f} s while the writer shares the cores")


def main() -> None:
    peak = run_local(peak_without_saves, 1)[0]
    measure("to a folder", peak)
    if "--remote" in sys.argv:
        import object_store

        object_store.reach_no_store()
        with closing(object_store.Server()) as server, object_store.only_reaching(server):
            os.environ["AWS_TIMEOUT"] = "5m"  # this server joins an upload's parts slowly
            measure("to S3 on loopback", peak, f"remote_dir={server.new_bucket()}/run")


if __name__ == "__main__":
    main()
