# ESM-2 with 3B parameters, on 32 GPUs. Submit it with esm2-3b.sbatch.
base: esm2-650m
run_dir: runs/esm2-3b
model: {num_layers: 36, hidden_size: 2560, num_attention_heads: 40}
train: {micro_batch_size: 8}
