# megatron-hooks train examples/middle_layer_loss/recipe.yaml
base: tiny
run_dir: runs/middle_layer_loss
hooks:  # logged as loss/kurtosis
  outliers: {type: "outliers.py:PenalizeOutliers", modules: decoder.layers.1, weight: 0.05}
