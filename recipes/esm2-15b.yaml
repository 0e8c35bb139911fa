# ESM-2 with 15B parameters, on 64 GPUs with ZeRO-3. Submit it with esm2-15b.sbatch.
base: esm2-650m
run_dir: runs/esm2-15b
model: {num_layers: 48, hidden_size: 5120, num_attention_heads: 40}
train: {micro_batch_size: 4}
optimizer: {lr: 1.6e-4, min_lr: 1.6e-5, weight_decay: 0.1}
scheduler: {lr_warmup_iters: 20000}
parallel: {shard: parameters}
