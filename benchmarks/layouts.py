"""Compares 20 steps of `tiny` in each parallel layout with the same steps on one rank.

python benchmarks/layouts.py [key=value ...]
"""

import functools
import json
import sys
import tempfile
from pathlib import Path

from megatron_bridge import Placement, Recipe, Trainer
from megatron_bridge.launch.local import run_local

COMMON = ["train.train_iters=20", "hooks.console=false", "hooks.evaluation=false"]
LAYOUTS = {
    "DP2, micro-batch 2": (2, ["train.micro_batch_size=2"]),
    "TP2": (2, ["parallel.tp=2"]),
    "PP2": (2, ["parallel.pp=2"]),
    "PP2 x VPP2": (2, ["parallel={pp: 2, vpp: 2}"]),
    "DP2 x TP2 x PP2 x VPP2": (8, ["parallel={tp: 2, pp: 2, vpp: 2}", "train.micro_batch_size=2"]),
}


def fit(recipe: Recipe, placement: Placement) -> None:
    Trainer(recipe, placement=placement).fit()


def metrics(name: str, nproc: int, overrides: list[str]) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        recipe = Recipe.load(name, [f"run_dir={folder}", *COMMON, *sys.argv[1:], *overrides])
        run_local(functools.partial(fit, recipe), nproc)
        return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def largest_differences(
    lines: list[dict[str, float]], reference: list[dict[str, float]]
) -> list[float]:
    pairs = list(zip(lines, reference, strict=True))
    return [max(abs(a[key] / b[key] - 1) for a, b in pairs) for key in ("loss", "grad_norm")]


def main() -> None:
    reference = metrics("tiny", 1, [])
    print(f"{'largest relative difference':<30}{'loss':>10}{'grad_norm':>10}")
    for name, (nproc, overrides) in LAYOUTS.items():
        loss, norm = largest_differences(metrics("tiny", nproc, overrides), reference)
        print(f"{name:<30}{loss:>10.1e}{norm:>10.1e}")


if __name__ == "__main__":
    main()
