# megatron-hooks train examples/parameter_state/recipe.yaml
base: tiny
run_dir: runs/parameter_state
hooks:  # evaluations also report val/between/loss and val/largest_move
  interpolation: {type: "interpolation.py:Interpolation", share: 0.8}
