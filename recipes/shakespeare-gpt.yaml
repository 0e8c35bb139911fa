# A GPT in nanoGPT's small character-level configuration. Pass it the Tiny Shakespeare text:
#   megatron-hooks train shakespeare-gpt data.train=tinyshakespeare.txt
run_dir: runs/shakespeare-${model.family}
model:
  family: gpt
  num_layers: 4
  hidden_size: 128
  num_attention_heads: 4
  seq_length: 64
data:
  tokenizer: bytes
  train: ???
  split: [90, 10]
train:
  train_iters: 2000
  global_batch_size: 12
  micro_batch_size: 12
optimizer:
  lr: 1e-3
  min_lr: 1e-4
  betas: [0.9, 0.99]
  weight_decay: 0.1
scheduler:
  lr_decay_style: cosine
  lr_warmup_iters: 100
hooks:
  evaluation: {every: 500}
