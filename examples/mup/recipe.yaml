# megatron-hooks train examples/mup/recipe.yaml
base: tiny
run_dir: runs/mup
model: {tie_embeddings: false}
hooks:
  mup: {type: "mup.py:MuP", base_width: 64}
