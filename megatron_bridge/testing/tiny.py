"""A recipe that trains in a fraction of a second."""

from pathlib import Path

from megatron_bridge.config.loading import Overrides, with_overrides
from megatron_bridge.config.recipe import Recipe


def tiny_recipe(run_dir: str | Path, overrides: Overrides = ()) -> Recipe:
    """Four steps of a four-layer Llama on the CPU, on text that comes with Python.

    It can run with data, tensor and pipeline parallelism of size 2 each.
    """
    values = {
        "run_dir": str(run_dir),
        "device": "cpu",
        "model": {
            "family": "llama",
            "num_layers": 4,
            "hidden_size": 32,
            "ffn_hidden_size": 48,
            "num_attention_heads": 4,
            "num_query_groups": 2,
            "seq_length": 16,
        },
        "data": {"train": "builtin:python"},
        "train": {"train_iters": 4, "global_batch_size": 8, "micro_batch_size": 2},
        "optimizer": {"lr": 3e-3},
        "hooks": {"console": False},
    }
    return Recipe.from_dict(with_overrides(values, overrides))
