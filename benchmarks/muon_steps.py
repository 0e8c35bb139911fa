"""How many steps Muon needs to reach AdamW's final validation loss, with the rate tuned for both.

    python benchmarks/muon_steps.py tinyshakespeare.txt

Each run has a whole schedule of its own: a run that is read off halfway has not yet decayed.
"""

import argparse
import tempfile
from pathlib import Path

from megatron_bridge import Recipe, Trainer


def final_loss(text: Path, name: str, lr: float, steps: int, seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        overrides = {
            "run_dir": folder,
            "seed": seed,
            "data.train": text,
            "train.train_iters": steps,
            "optimizer": {"name": name, "lr": lr, "min_lr": lr / 10},
            "hooks": {"console": False, "checkpoint": False, "evaluation": {"every": steps}},
        }
        loss = Trainer(Recipe.load("shakespeare-llama", overrides)).fit().metrics["val/loss"]
    print(f"{name:6} lr {lr:<7g} {steps:5} steps  seed {seed}  val/loss {loss:.4f}", flush=True)
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--rates", type=float, nargs="+", default=[5e-4, 1e-3, 2e-3, 4e-3, 8e-3])
    parser.add_argument("--shares", type=float, nargs="+", default=[0.8, 0.7, 0.6, 0.5, 0.4])
    parser.add_argument("--seed", type=int, default=1234)
    given = parser.parse_args()
    best = {
        name: min(
            (final_loss(given.text, name, lr, given.steps, given.seed), lr) for lr in given.rates
        )
        for name in ("adamw", "muon")
    }
    (target, _), (loss, lr) = best["adamw"], best["muon"]
    fewest = given.steps if loss <= target else None
    for steps in (round(share * given.steps) for share in given.shares):
        if fewest is None or final_loss(given.text, "muon", lr, steps, given.seed) > target:
            break
        fewest = steps
    if fewest is None:
        print(f"Muon does not reach AdamW's {target:.4f}.")
    else:
        print(f"Muon reaches AdamW's {target:.4f} in {fewest} steps: {given.steps / fewest:.2f} x.")


if __name__ == "__main__":
    main()
