# pip install --editable examples/research_fork
# megatron-hooks train examples/research_fork/recipe.yaml
base: tiny
run_dir: runs/goldfish
hooks:
  goldfish: {one_in: 4}
