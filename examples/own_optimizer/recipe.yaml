# megatron-hooks train examples/own_optimizer/recipe.yaml
base: tiny
run_dir: runs/own_optimizer
optimizer: {name: "lion.py:Lion", lr: 5e-4}
