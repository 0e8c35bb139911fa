# megatron-hooks train examples/pendulum/recipe.yaml --nproc 2
run_dir: runs/pendulum
model:
  family: pendulum.py:network
  options: {width: 64}
data:
  train: pendulum.py:swings
  split: [95, 5]
loss:
  terms:
    huber: {delta: 0.5}
    l1: {weight: {linear: {0: 0, 400: 0.1}}}
train: {train_iters: 600, global_batch_size: 64, micro_batch_size: 32}
optimizer: {lr: 1e-2, weight_decay: 0}
hooks:
  ema: {decay: 0.95}
  evaluation: {every: 200}
