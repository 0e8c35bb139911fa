# megatron-hooks train examples/reweight_sources/recipe.yaml
base: tiny
run_dir: runs/reweight_sources
data:
  train:
    - {path: builtin:python, name: prose, max_records: 70, weight: 1}
    - {path: "sums.py:sums", weight: 1}
hooks:
  evaluation: {every: 20}
  reweight: {type: "reweighting.py:ReweightByLoss"}
