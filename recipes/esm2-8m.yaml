# MLM pretraining of ESM-2 with 8M parameters. It also runs on a CPU.
# For a short run on your own proteins:
#   megatron-hooks train esm2-8m data.train=proteins.fasta train.train_iters=3000
run_dir: runs/esm2-8m
model:
  family: esm2
  num_layers: 6
  hidden_size: 320
  num_attention_heads: 20
  seq_length: 1024
data:
  tokenizer: esm2
  train: {path: "hf:nvidia/esm2_uniref_pretraining_data", streaming: true}
  text_field: sequence
  mlm_probability: 0.15
  packing: true
  shuffle_buffer: 10000
  readers: 8                    # for a streaming source: readers in all, spread over the ranks
  workers: 1                    # for a Python dataset: worker processes per rank
train: {train_iters: 500000, global_batch_size: 4, micro_batch_size: 1}
optimizer: {lr: 4e-4, min_lr: 4e-5, betas: [0.9, 0.98], eps: 1e-8, weight_decay: 0.01}
scheduler: {lr_decay_style: linear, lr_warmup_iters: 2000, lr_decay_fraction: 0.9}
hooks:
  checkpoint: {every: 1000, keep: 5, background: true}
  export: {}
