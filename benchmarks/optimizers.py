"""Each rank's share of an optimizer's state and work, and the time of an update.

python benchmarks/optimizers.py [RANKS]
"""

import functools
import statistics
import sys
import tempfile
import time

import torch
from torch.utils.flop_counter import FlopCounterMode

from megatron_bridge import Hook, Recipe, Trainer
from megatron_bridge.launch.local import run_local

MODEL = {"num_layers": 8, "hidden_size": 384, "ffn_hidden_size": 1024, "seq_length": 32}
OPTIMIZERS = {
    "adamw": {},
    "sgd": {"name": "torch.optim:SGD", "options": {"momentum": 0.9}},
    "muon": {"name": "muon"},
}
STEPS, MIB = 8, 2**20


class Measure(Hook):
    """Counts the GEMMs of the first update, and times the others."""

    _seconds: list[float] = []  # noqa: RUF012

    def on_phase_start(self, event):
        if event.name == "update":
            event.run.gather(None)  # so that no rank's time includes waiting for the others
            if event.run.progress.step == 1:
                self._counter = FlopCounterMode(display=False).__enter__()
            self._started = self._now(event.run)

    def on_phase_end(self, event):
        if event.name == "update" and event.run.progress.step == 1:
            self._counter.__exit__(None, None, None)
        elif event.name == "update":
            self._seconds.append(self._now(event.run) - self._started)

    def on_last_step(self, event):
        updaters = event.run.engine.optimizer.updates.updaters
        self._state = sum(s.values.nbytes for each in updaters for s in each.spans_to_save())

    def _now(self, run):
        if run.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def figures(self):
        flops, seconds = self._counter.get_total_flops(), statistics.median(self._seconds)
        return self._state / MIB, flops / 1e9, seconds * 1000


def measure(recipe, placement):
    torch.set_num_threads(1)
    Trainer(recipe, [hook := Measure()], placement=placement).fit()
    return hook.figures()


def main(most):
    print(f"{'optimizer':<10}{'rank':>8}{'state, MiB':>12}{'GEMMs, GFLOP':>14}{'update, ms':>12}")
    for name, optimizer in OPTIMIZERS.items():
        for ranks in 1, most:
            with tempfile.TemporaryDirectory() as folder:
                changes = {"model": MODEL, "optimizer": optimizer, "run_dir": folder}
                changes["train"] = {"train_iters": STEPS, "global_batch_size": most}
                changes |= {"train.micro_batch_size": 1, "scheduler": None}
                changes["hooks"] = dict.fromkeys(("console", "checkpoint", "evaluation"), False)
                work = functools.partial(measure, Recipe.load("tiny", changes))
                for rank, (state, flops, time_taken) in enumerate(run_local(work, ranks, 900)):
                    place = f"{rank} of {ranks}"
                    print(f"{name:<10}{place:>8}{state:>12.1f}{flops:>14.1f}{time_taken:>12.0f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2)
