"""The models and batches that are timed. Weights and tokens are random: nothing is downloaded."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers

from megatron_bridge import Recipe

LR, BETAS, WEIGHT_DECAY, CLIP = 1e-4, (0.9, 0.95), 0.1, 1.0


@dataclass(frozen=True)
class Workload:
    config: transformers.PretrainedConfig
    seq_length: int
    micro_batch_size: int
    microbatches: int
    turns: int
    """How many steps are timed against each peer."""

    @property
    def tokens(self):
        return self.seq_length * self.micro_batch_size * self.microbatches

    @property
    def is_encoder(self):
        return self.config.model_type == "esm"

    @property
    def suits_stock_layers(self):
        """They have no ESM-2, and keep every attention score, which for long rows does not fit."""
        return not self.is_encoder and self.seq_length <= 1024

    @property
    def model_class(self):
        return transformers.EsmForMaskedLM if self.is_encoder else transformers.LlamaForCausalLM

    @property
    def flops_per_token(self):
        """6 for each weight in a product, and attention's, of which a causal mask saves half."""
        c = self.config
        keys = (
            c.hidden_size
            * getattr(c, "num_key_value_heads", c.num_attention_heads)
            // c.num_attention_heads
        )
        layer = 2 * (c.hidden_size + keys) + (2 if self.is_encoder else 3) * c.intermediate_size
        weights = c.hidden_size * (
            c.num_hidden_layers * layer + c.vocab_size + self.is_encoder * c.hidden_size
        )
        attention = (12 if self.is_encoder else 6) * c.num_hidden_layers * c.hidden_size
        return 6 * weights + attention * self.seq_length

    def recipe(self, folder: Path, device: str, **changes) -> Recipe:
        """Writes the model and the data into `folder`, the first time."""
        data = folder / ("proteins.fasta" if self.is_encoder else "tokens.npy")
        if not data.exists():
            transformers.logging.disable_progress_bar()
            torch.manual_seed(0)
            self.model_class(self.config).save_pretrained(folder / "model")
            self._write_data(data)
        values = {
            "run_dir": folder / f"run-{len(list(folder.glob('run-*')))}",
            "device": device,
            "model": {"pretrained": str(folder / "model"), "seq_length": self.seq_length},
            "data": {"train": data, "tokenizer": "esm2" if self.is_encoder else "bytes"},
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
            "hooks": {"mixed_precision": {"dtype": "bf16"}} if device == "cuda" else {},
        }
        return Recipe.from_dict(values | changes)

    def _write_data(self, path: Path):
        draw = np.random.default_rng(0)
        if not self.is_encoder:
            np.save(path, draw.integers(self.config.vocab_size, size=1 << 20, dtype=np.int32))
            return
        # Each fills its row, so that nobody gains by skipping padding.
        residues = draw.choice(list("ACDEFGHIKLMNPQRSTVWY"), (256, self.seq_length - 2))
        path.write_text("".join(f">p\n{''.join(each)}\n" for each in residues))


def llama(layers, hidden, ffn, heads, groups, vocabulary):
    return transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=ffn,
        num_attention_heads=heads,
        num_key_value_heads=groups,
        vocab_size=vocabulary,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
        use_cache=False,
    )


ESM2_8M = transformers.EsmConfig(
    num_hidden_layers=6,
    hidden_size=320,
    intermediate_size=1280,
    num_attention_heads=20,
    vocab_size=33,
    mask_token_id=32,
    pad_token_id=1,
    position_embedding_type="rotary",
    token_dropout=True,
    emb_layer_norm_before=False,
    hidden_dropout_prob=0.0,
    attention_probs_dropout_prob=0.0,
    layer_norm_eps=1e-5,
    max_position_embeddings=1026,
)

WORKLOADS = {
    "reference": Workload(llama(4, 256, 704, 4, 2, 8192), 512, 4, 2, turns=11),
    "smollm2": Workload(llama(30, 576, 1536, 9, 3, 49152), 1024, 1, 1, turns=5),
    "esm2": Workload(ESM2_8M, 1024, 2, 1, turns=7),
    "llama-1b": Workload(llama(16, 2048, 8192, 32, 8, 128256), 4096, 1, 16, turns=7),
}
