# pip install examples/own_family
# megatron-hooks train examples/own_family/recipe.yaml
base: tiny
run_dir: runs/own_family
model: {family: arcee}
hooks: {export: true}
