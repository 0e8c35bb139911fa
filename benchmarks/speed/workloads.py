"""The models and batches that are timed. Weights and tokens are random: nothing is downloaded."""

import json
import string
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

LR, BETAS, WEIGHT_DECAY, CLIP = 1e-4, (0.9, 0.95), 0.1, 1.0
TOKENS = 1 << 21
CPU_PEERS = ("transformers", "compiled", "lightning", "megatron")


@dataclass(frozen=True)
class Workload:
    model: dict
    """The recipe's `model` section."""
    seq_length: int
    micro_batch_size: int
    microbatches: int
    turns: int = 3
    """How many steps are timed against each peer."""
    peers: tuple[str, ...] = CPU_PEERS
    """The peers that run unless `--peers` is given."""
    packed: bool = False
    fp8: bool = False

    @property
    def tokens(self):
        return self.seq_length * self.micro_batch_size * self.microbatches

    @property
    def is_encoder(self):
        return self.model["family"] == "esm2"

    @property
    def flops_per_token(self):
        """6 FLOPs per matmul weight, plus attention's FLOPs, which a causal mask halves.

        The router is left out. A packed row counts as one document, and FP8 as bf16.
        """
        model = self.model
        layers, hidden = model["num_layers"], model["hidden_size"]
        heads = model["num_attention_heads"]
        keys = hidden * model.get("num_query_groups", heads) // heads
        experts = model["moe"]["router_topk"] if "moe" in model else 1
        mlp = (2 if self.is_encoder else 3) * model["ffn_hidden_size"] * experts
        head = model["vocab_size"] + (hidden if self.is_encoder else 0)
        weights = hidden * (layers * (2 * (hidden + keys) + mlp) + head)
        return 6 * weights + (12 if self.is_encoder else 6) * layers * hidden * self.seq_length

    def shrunk(self):
        """A tiny version, to check that every contender runs and computes the same results."""
        sizes = {"num_layers": 2, "hidden_size": 64, "ffn_hidden_size": 64}
        sizes |= {"num_attention_heads": 4}
        if not self.is_encoder:
            sizes |= {"num_query_groups": 2, "vocab_size": 512}
        batch = {"seq_length": 32, "micro_batch_size": 2, "microbatches": 2}
        return replace(self, model=self.model | sizes, turns=1, **batch)

    def recipe(self, folder: Path, device: str, overrides=()):
        """A recipe with a new run folder. Writes the data into `folder`, the first time."""
        from megatron_bridge import Recipe

        number = len(list(folder.glob("recipe-*")))
        values = {
            "run_dir": str(folder / f"run-{number}"),
            "device": device,
            "model": self.model | {"seq_length": self.seq_length},
            "data": self._data(folder),
            "train": {
                "train_iters": 999,  # short of the first save, since no peer saves
                "global_batch_size": self.micro_batch_size * self.microbatches,
                "micro_batch_size": self.micro_batch_size,
            },
            "optimizer": {
                "lr": LR,
                "betas": BETAS,
                "weight_decay": WEIGHT_DECAY,
                "clip_grad": CLIP,
            },
            "scheduler": {"lr_decay_style": "constant"},
            "hooks": self._hooks(device),
        }
        file = folder / f"recipe-{number}.yaml"
        file.write_text(json.dumps(values))
        return Recipe.load(file, overrides)

    def _hooks(self, device):
        if self.fp8:
            fp8 = {"backend": "torch", "fp8": "hybrid", "fp8_recipe": "current"}
            return {"mixed_precision": {"dtype": "bf16", **fp8}}
        return {"mixed_precision": {"dtype": "bf16"}} if device == "cuda" else {}

    def _data(self, folder):
        if self.is_encoder:
            name, write, keys = "proteins.fasta", self._write_proteins, {"tokenizer": "esm2"}
        elif self.packed:
            name, write = "documents.jsonl", self._write_documents
            keys = {"tokenizer": "bytes", "packing": True, "whole_documents": False}
        else:
            name, write, keys = "tokens.npy", self._write_tokens, {"tokenizer": "bytes"}
        if not (folder / name).exists():
            write(folder / name, np.random.default_rng(0))
        return {"train": str(folder / name), **keys}

    def _write_tokens(self, path, draw):
        np.save(path, draw.integers(self.model["vocab_size"], size=TOKENS, dtype=np.int32))

    def _write_proteins(self, path, draw):
        """Each protein fills its row, so that nobody gains by skipping padding."""
        residues = draw.choice(list("ACDEFGHIKLMNPQRSTVWY"), (256, self.seq_length - 2))
        path.write_text("".join(f">p\n{''.join(each)}\n" for each in residues))

    def _write_documents(self, path, draw):
        """Each document's length is between a quarter of a row and a whole row."""
        letters = np.frombuffer(string.ascii_letters.encode(), np.uint8)
        lengths = draw.integers(self.seq_length // 4, self.seq_length, 400)
        texts = [draw.choice(letters, length).tobytes().decode() for length in lengths]
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def llama(layers, hidden, ffn, heads, groups, vocabulary):
    return {
        "family": "llama",
        "num_layers": layers,
        "hidden_size": hidden,
        "ffn_hidden_size": ffn,
        "num_attention_heads": heads,
        "num_query_groups": groups,
        "vocab_size": vocabulary,
        "tie_embeddings": True,
    }


def with_experts(model, experts=64, top=8):
    """The MoE auxiliary loss is off, since transformers' formula differs from Megatron's."""
    return model | {"moe": {"num_experts": experts, "router_topk": top, "aux_loss_coeff": 0}}


ESM2_8M = {
    "family": "esm2",
    "num_layers": 6,
    "hidden_size": 320,
    "ffn_hidden_size": 1280,
    "num_attention_heads": 20,
    "vocab_size": 33,
}
MOE = with_experts(llama(4, 256, 128, 4, 4, 8192))  # OLMoE's proportions
OLMOE_LAYERS = with_experts(llama(4, 2048, 1024, 16, 16, 50304))
LLAMA_1B = llama(16, 2048, 8192, 32, 8, 128256)
LLAMA_8B_LAYERS = Workload(llama(8, 4096, 14336, 32, 8, 32000), 8192, 1, 8, peers=("megatron-te",))

WORKLOADS = {
    "reference": Workload(llama(4, 256, 704, 4, 2, 8192), 512, 4, 2, turns=11),
    "smollm2": Workload(llama(30, 576, 1536, 9, 3, 49152), 1024, 1, 1, turns=5),
    "esm2": Workload(ESM2_8M, 1024, 2, 1, turns=7, peers=CPU_PEERS[:3]),
    "moe": Workload(MOE, 512, 4, 2, turns=7, peers=("transformers", "expert-loop", "compiled")),
    "llama-1b": Workload(LLAMA_1B, 4096, 2, 8, peers=("megatron-te", "compiled", "liger")),
    "llama-8b": LLAMA_8B_LAYERS,
    "olmoe": Workload(OLMOE_LAYERS, 4096, 2, 4, peers=("megatron-te", "transformers")),
    "fp8": replace(LLAMA_8B_LAYERS, fp8=True),
    "packed": replace(LLAMA_8B_LAYERS, packed=True),
}
