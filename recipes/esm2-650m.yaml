# ESM-2 with 650M parameters, on 8 GPUs. Submit it with esm2-650m.sbatch.
# The global batch is 2M tokens.
base: esm2-8m
run_dir: runs/esm2-650m
device: cuda
model: {num_layers: 33, hidden_size: 1280, num_attention_heads: 20}
train: {global_batch_size: 2048, micro_batch_size: 16}
hooks:
  mixed_precision: {dtype: bf16}
