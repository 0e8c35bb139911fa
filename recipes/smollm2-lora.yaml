# Like smollm2-finetune, but with LoRA. The run exports an adapter that the peft library loads.
base: smollm2-finetune
run_dir: runs/smollm2-lora
optimizer: {lr: 2e-3}
hooks:
  lora: {rank: 8, alpha: 16}
  export: {format: peft}
