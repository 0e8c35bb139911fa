"""How long a background save holds up training, and how much memory it takes. Linux only.

python benchmarks/checkpoint.py [key=value ...]
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

from megatron_bridge import Hook, Recipe, Trainer, events

SAVES = 6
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
    """Alternates three quiet steps with a save, and notes what each took."""

    _stalls: list[float] = []  # noqa: RUF012
    _landings: list[float] = []  # noqa: RUF012
    _steps: dict[bool, list[float]] = {False: [], True: []}  # noqa: RUF012
    _quiet_steps: int = -2
    _is_saving: bool = False

    def on_step_start(self, event: events.StepStart) -> None:
        self._step_began = time.perf_counter()

    def on_step_end(self, event: events.StepEnd) -> None:
        self._steps[self._is_saving].append(time.perf_counter() - self._step_began)
        self._quiet_steps += not self._is_saving
        if self._quiet_steps == 3:
            self._quiet_steps, self._is_saving = 0, True
            if not self._stalls:
                self._peak_before = memory("VmHWM")
            event.run.request_save()

    def on_phase_start(self, event: events.PhaseStart) -> None:
        if event.name == "save":
            self._save_began = time.perf_counter()

    def on_phase_end(self, event: events.PhaseEnd) -> None:
        if event.name == "save":
            self._stalls.append(time.perf_counter() - self._save_began)

    def on_checkpoint_saved(self, event: events.CheckpointSaved) -> None:
        self._landings.append(time.perf_counter() - self._save_began)
        self._is_saving = False
        event.run.request_delete(event.run.checkpoints[-1])
        if len(self._stalls) == SAVES:
            self._extra_memory = memory("VmHWM") - self._peak_before
            self._size = sum(path.stat().st_size for path in event.path.glob("*.bin"))
            self._device = event.run.device
            event.run.request_stop("measured")


def plain_copies(size: int, device: torch.device) -> tuple[float, float]:
    """One flat copy of the state to the host: into new memory, and into memory in use."""
    source, fresh, reused = torch.ones(size // 4, device=device), [], []
    for _ in range(5):
        target = torch.empty(size // 4)
        for times in (fresh, reused):
            began = time.perf_counter()
            target.copy_(source)
            times.append(time.perf_counter() - began)
    return statistics.median(fresh), statistics.median(reused)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        recipe = Recipe.load("tiny", [f"run_dir={folder}", *SETTINGS, *sys.argv[1:]])
        Trainer(recipe, [timer := TimesSaves()]).fit()
    fresh, reused = plain_copies(timer._size, timer._device)
    first, later = timer._stalls[0], statistics.median(timer._stalls[1:])
    quiet, busy = (statistics.median(timer._steps[saving]) for saving in (False, True))
    print(f"state        {timer._size / 12e6:.0f}M parameters, {timer._size / 1e6:.0f} MB")
    print(f"first save   {first:.3f} s, {first / fresh:.2f} x a copy into new memory")
    print(f"later saves  {later:.3f} s, {later / reused:.2f} x a copy into reused memory")
    print(f"memory       {timer._extra_memory / timer._size:.3f} x the state more at the peak")
    print(f"committed    {statistics.median(timer._landings):.1f} s after the request")
    print(f"a step       {quiet:.2f} s, and {busy:.2f} s while the writer shares the cores")


if __name__ == "__main__":
    main()
