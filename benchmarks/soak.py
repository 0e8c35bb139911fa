"""Kills random ranks at random moments, saves included, and checks that the run loses nothing.

python benchmarks/soak.py [--kills 30] [--seed 0]
"""

import argparse
import functools
import json
import os
import random
import signal
import tempfile
import threading
from pathlib import Path

from megatron_bridge import Hook, Placement, Recipe, Trainer, events
from megatron_bridge.launch.local import RankError, run_local

SETTINGS = [
    "model={hidden_size: 32, ffn_hidden_size: 48, seq_length: 16}",
    "train={global_batch_size: 12, micro_batch_size: 2}",
    "optimizer.lr=1e-3",
    "hooks={console: false, evaluation: false, ema: true, checkpoint: {every: 2, keep: 1}}",
]
FIXED = (4, ["parallel.pp=2", "model.dropout=0.1"])
CHANGING = [
    (1, []),
    (2, []),
    (3, []),
    (2, ["parallel.tp=2"]),
    (2, ["parallel={pp: 2, vpp: 2}"]),
    (4, ["parallel.pp=2"]),
]
STEPS_PER_KILL = 6
Layout = tuple[int, list[str]]


class KillsARank(Hook):
    """Kills one rank `delay` seconds after a phase starts for the `count`-th time.

    If the run reaches its last step first, every rank is killed there.
    """

    rank: int
    phase: str
    count: int
    delay: float

    def on_phase_start(self, event: events.PhaseStart) -> None:
        if event.name != self.phase:
            return
        self.count -= 1
        if self.count == 0 and event.run.ranks.rank == self.rank:
            threading.Timer(self.delay, self.kill).start()

    def on_last_step(self, event: events.LastStep) -> None:
        self.kill()

    def kill(self) -> None:
        os.kill(os.getpid(), signal.SIGKILL)


def fit(recipe: Recipe, hooks: list[Hook], placement: Placement) -> None:
    Trainer(recipe, hooks, placement=placement).fit()


def train(folder: Path, steps: int, layout: Layout, hooks: list[Hook]) -> None:
    overrides = [f"run_dir={folder}", f"train.train_iters={steps}", *SETTINGS, *layout[1]]
    run_local(functools.partial(fit, Recipe.load("tiny", overrides), hooks), layout[0], timeout=600)


def soak(folder: Path, kills: int, layouts: list[Layout], rng: random.Random) -> int:
    """Returns how many of the kills left a save half written."""
    torn = 0
    for _ in range(kills):
        layout = rng.choice(layouts)
        phase = rng.choice(["data", "update", "save", "save"])
        count = rng.randint(1, 3 if phase == "save" else 6)
        killer = KillsARank(
            rank=rng.randrange(layout[0]), phase=phase, count=count, delay=rng.uniform(0, 0.15)
        )
        try:
            train(folder, kills * STEPS_PER_KILL, layout, [killer])
        except RankError as error:
            if error.killed_by != signal.SIGKILL:
                raise
        else:
            raise SystemExit("a run outlived its kill")
        if any(folder.glob("checkpoints/*.partial")):
            torn += 1
    train(folder, kills * STEPS_PER_KILL, layouts[-1], [])
    return torn


def losses(folder: Path, steps: int) -> list[float]:
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    if [line["step"] for line in lines] != list(range(1, steps + 1)):
        raise SystemExit("metrics.jsonl does not have each step once")
    return [line["loss"] for line in lines]


def final_bytes(folder: Path) -> list[bytes]:
    return [path.read_bytes() for path in sorted(max(folder.glob("checkpoints/*")).glob("*.bin"))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    steps = options.kills * STEPS_PER_KILL
    for name, layouts in (("a fixed layout", [FIXED]), ("changing layouts", CHANGING)):
        with tempfile.TemporaryDirectory() as scratch:
            unbroken, broken = Path(scratch, "unbroken"), Path(scratch, "broken")
            train(unbroken, steps, layouts[0], [])
            torn = soak(broken, options.kills, layouts, rng)
            pairs = zip(losses(broken, steps), losses(unbroken, steps), strict=True)
            worst = max(abs(ours / theirs - 1) for ours, theirs in pairs)
            same_bits = final_bytes(broken) == final_bytes(unbroken)
        print(
            f"{name}: {options.kills} kills, {torn} inside a save; {steps} steps, each step once; "
            f"losses within {worst:.1e}; final state {'' if same_bits else 'not '}equal bit for bit"
        )
        if worst > 1e-4 or (len(layouts) == 1 and not same_bits):
            raise SystemExit("the run differs from the unbroken one")


if __name__ == "__main__":
    main()
