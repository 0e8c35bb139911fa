# megatron-hooks train examples/loss_term/recipe.yaml
base: tiny
run_dir: runs/loss_term
loss:
  terms:  # beside cross_entropy. Logged as loss/focal
    focal: {type: "focal.py:Focal", gamma: 2, weight: {linear: {0: 0, 100: 0.5}}}
