# megatron-hooks train examples/own_layer/recipe.yaml
base: tiny
run_dir: runs/own_layer
model:
  no_rope_freq: 1                   # ALiBi takes the place of RoPE in every layer
  layers:
    mlp: {type: "my_layers.py:StarReLU", scale: 1.0}
    core_attention: my_layers.py:ALiBi
