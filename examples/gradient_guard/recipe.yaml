# megatron-hooks train examples/gradient_guard/recipe.yaml
base: tiny
run_dir: runs/gradient_guard
hooks:
  layer_guard: {type: "layer_guard.py:LayerGuard", factor: 3}
