# megatron-hooks train examples/ema_subclass/recipe.yaml
base: tiny
run_dir: runs/ema_subclass
hooks:
  ema: {type: "power_ema.py:PowerEMA", power: 7}  # evaluations also report val/ema/loss
