# Pretrains a small Llama on Python's own documentation and standard library, so it needs no download.
# It takes about a minute on two cores.
run_dir: runs/tiny
model:
  family: llama
  num_layers: 4
  hidden_size: 128
  ffn_hidden_size: 352
  num_attention_heads: 4
  num_query_groups: 2
  seq_length: 128
data:
  tokenizer: bytes
  train: builtin:python
  split: [98, 2]
train:
  train_iters: 200
  global_batch_size: 16
  micro_batch_size: 4
optimizer:
  lr: 3e-3
scheduler:
  lr_decay_style: cosine
  lr_warmup_fraction: 0.1
hooks:
  evaluation: {every: 50, samples: 128}
