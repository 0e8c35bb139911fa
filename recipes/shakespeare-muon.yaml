# Like shakespeare-llama, but Muon trains the hidden matrices. Pass it the Tiny Shakespeare text:
#   megatron-hooks train shakespeare-muon data.train=tinyshakespeare.txt
base: shakespeare-llama.yaml
run_dir: runs/shakespeare-muon
optimizer:
  name: muon
  lr: 4e-3
  min_lr: 4e-4
