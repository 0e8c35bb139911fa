"""Compares 20 steps on compiled kernels with the same steps on eager kernels, in each layout.

python benchmarks/compiled_kernels.py data.train=tinyshakespeare.txt [key=value ...]
"""

from layouts import largest_differences, metrics

MODELS = {"dense": [], "MoE": ["model.moe={num_experts: 8, ffn_hidden_size: 176}"]}
LAYOUTS = {
    "one rank": (1, []),
    "TP2": (2, ["parallel={tp: 2, sequence_parallel: true}"]),
    "PP2 x VPP2": (2, ["parallel={pp: 2, vpp: 2}"]),
    "CP2": (2, ["parallel.cp=2"]),
    "EP2": (2, ["parallel.ep=2"]),
}


def main() -> None:
    print(f"{'largest relative difference':<30}{'loss':>10}{'grad_norm':>10}")
    for model, settings in MODELS.items():
        common = [*settings, "train.micro_batch_size=3"]
        reference = metrics("shakespeare-llama", 1, [*common, "kernels=eager"])
        for name, (nproc, layout) in LAYOUTS.items():
            if name == "EP2" and not settings:
                continue
            compiled = metrics("shakespeare-llama", nproc, [*common, *layout, "kernels=compiled"])
            loss, norm = largest_differences(compiled, reference)
            print(f"{f'{model}, {name}':<30}{loss:>10.1e}{norm:>10.1e}", flush=True)


if __name__ == "__main__":
    main()
