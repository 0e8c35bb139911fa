"""Non-padding tokens per second of esm2-8m on one thread, with sequence packing and with padding.

python benchmarks/packing.py PROTEINS [key=value ...]

Rows have 1,024 tokens, and the two settings alternate. On a CPU the clock is the process's CPU
time, so other work on the machine has little effect. On a GPU it is wall time.
"""

import sys
import tempfile
import time

import torch

from megatron_bridge import Hook, Recipe, Trainer, events

ROUNDS, WARM_UP = 2, 1
COMMON = ["train.train_iters=5", "scheduler.lr_warmup_iters=0"]
COMMON += [f"hooks.{name}=false" for name in ("console", "checkpoint", "export")]


class Meter(Hook):
    _tokens: int = 0
    _seconds: float = 0.0
    _start: float = 0.0

    def on_step_start(self, event: events.StepStart) -> None:
        self._start = self._now(event)

    def on_step_end(self, event: events.StepEnd) -> None:
        if event.step > WARM_UP:
            self._seconds += self._now(event) - self._start

    def on_forward_start(self, event: events.ForwardStart) -> None:
        if event.step > WARM_UP:
            self._tokens += int((event.batch.tokens != 1).sum())  # all but <pad>

    def _now(self, event: events.Event) -> float:
        if event.run.device.type == "cpu":
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()


def main(proteins: str, *overrides: str) -> None:
    torch.set_num_threads(1)
    totals = {False: torch.zeros(3), True: torch.zeros(3)}
    for seed in range(ROUNDS):
        for packing, total in totals.items():
            with tempfile.TemporaryDirectory() as folder:
                mine = [f"run_dir={folder}", f"data.train={proteins}", f"data.packing={packing}"]
                recipe = Recipe.load("esm2-8m", [*COMMON, *mine, f"seed={seed}", *overrides])
                steps = Trainer(recipe, [meter := Meter()]).fit().step - WARM_UP
            places = steps * recipe.train.batch_sizes[0] * recipe.model.seq_length
            total += torch.tensor([meter._tokens, meter._seconds, places])
    rates = {}
    for packing, total in totals.items():
        tokens, seconds, places = total.tolist()
        rates[packing] = tokens / seconds
        name = "packed" if packing else "padded"
        print(f"{name}: {rates[packing]:,.0f} real tokens/s, rows {tokens / places:.0%} full")
    print(f"packing gives {rates[True] / rates[False]:.2f} times as many")


if __name__ == "__main__":
    main(*sys.argv[1:])
