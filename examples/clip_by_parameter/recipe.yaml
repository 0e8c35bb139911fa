# megatron-hooks train examples/clip_by_parameter/recipe.yaml
base: tiny
run_dir: runs/clip_by_parameter
optimizer: {clip_grad: 0}
hooks:
  clip_by_parameter: {type: "clipping.py:ClipByParameter", limit: 0.2}
