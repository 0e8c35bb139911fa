"""A rank's peak memory over a whole run, at each level of `parallel.shard` (DDP, ZeRO-1/2/3).

python benchmarks/sharding.py [RANKS]
"""

import functools
import os
import resource
import sys
import tempfile

os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # or glibc would keep what torch has freed

import torch

from megatron_bridge import Recipe, Trainer
from megatron_bridge.launch.local import run_local
from megatron_bridge.planning.memory import MemoryEstimate

MODEL = {"num_layers": 16, "hidden_size": 768, "ffn_hidden_size": 2048, "seq_length": 32}
MIB = 2**20


def peak_of_a_rank(recipe, placement):
    if torch.cuda.is_available():
        Trainer(recipe, placement=placement).fit()
        return torch.cuda.max_memory_allocated(placement.local_rank)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    Trainer(recipe, placement=placement).fit()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024


def main(ranks):
    print(f"{'shard':<12}{'measured':>10}{'estimate':>10}  MiB, on the fullest of {ranks} ranks")
    for shard in "none", "optimizer", "gradients", "parameters":
        with tempfile.TemporaryDirectory() as folder:
            changes = {f"model.{key}": value for key, value in MODEL.items()}
            changes |= {"run_dir": folder, "parallel.shard": shard, "scheduler": None}
            changes["train"] = {"train_iters": 3, "global_batch_size": ranks, "micro_batch_size": 1}
            changes["hooks"] = dict.fromkeys(("console", "checkpoint", "evaluation"), False)
            recipe = Recipe.load("tiny", changes)
            peak = max(run_local(functools.partial(peak_of_a_rank, recipe), ranks, timeout=900))
        estimate = MemoryEstimate(recipe, 257, ranks, is_half=False, averages=0).of_stage(0).total
        print(f"{shard:<12}{peak / MIB:>10.0f}{estimate / MIB:>10.0f}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 4)
