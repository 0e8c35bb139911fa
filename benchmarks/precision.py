"""The loss of the `tiny` recipe with emulated FP8 and FP4 training.

python benchmarks/precision.py [key=value ...]
"""

import json
import sys
import tempfile
from pathlib import Path

from megatron_bridge import Recipe, Trainer

# At the recipe's own learning rate, so short a run is noisy enough to hide the formats' effect.
SHORT = ["train.train_iters=100", "train.global_batch_size=4", "optimizer.lr=5e-4"]
PLANS = [
    "",
    "fp8: hybrid",
    "fp8: hybrid, fp8_recipe: current",
    "fp8: e4m3, fp8_recipe: block",
    "fp8: e4m3, fp8_recipe: mx",
    "fp8: e4m3, fp8_recipe: mx, fp4: nvfp4, fp4_layers: [2, 3]",
    "fp4: nvfp4",
]


def last_metrics(plan: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        overrides = [*SHORT, "hooks.console=false", f"run_dir={folder}"]
        settings = "backend: emulated, dtype: fp32"
        if plan:
            settings += f", {plan}"
            overrides.append("hooks.quantization_statistics.every=100")
        overrides.append(f"hooks.mixed_precision={{{settings}}}")
        Trainer(Recipe.load("tiny", [*overrides, *sys.argv[1:]])).fit()
        return json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])


if __name__ == "__main__":
    print("| Plan | `val/loss` | input's error | gradient's error |\n|---|---|---|---|")
    for plan in PLANS:
        metrics = last_metrics(plan)
        errors = [
            metrics.get(f"quantization/decoder.layers.1/{operand}/error", 0.0)
            for operand in ("input", "gradient")
        ]
        cells = [f"`{plan}`" if plan else "fp32", f"{metrics['val/loss']:.4f}"]
        print("|", " | ".join(cells + [f"{error:.1%}" for error in errors]), "|", flush=True)
