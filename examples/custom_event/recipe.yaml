# megatron-hooks train examples/custom_event/recipe.yaml
# megatron-hooks inspect examples/custom_event/runs/custom_event
base: tiny
run_dir: runs/custom_event
scheduler: {lr_decay_style: constant}
hooks:
  evaluation: {every: 20}
  find_plateau: {type: "plateau.py:FindPlateau", min_gain: 0.02}
  save_at_plateau: {type: "plateau.py:SaveAtPlateau"}
