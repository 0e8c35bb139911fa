# Supervised fine-tuning (SFT) of SmolLM2-135M on built-in chats. It takes a few minutes on two cores.
# For your own chats, add data.train=chats.jsonl and a longer model.seq_length.
run_dir: runs/smollm2-finetune
model:
  pretrained: HuggingFaceTB/SmolLM2-135M
  seq_length: 128
data:
  train: builtin:chats
  split: [5, 1]
  chat_template: plain
  packing: true
train: {train_epochs: 3, global_batch_size: 2, micro_batch_size: 1}
optimizer: {lr: 1e-4, weight_decay: 0}
scheduler: {lr_decay_style: linear, lr_warmup_fraction: 0.1}
hooks:
  evaluation: {every: 1 epoch, at_start: true}
  export: {}
