"""Megatron's own distributed checkpoints, in its `torch_dist` format: weights in and out."""
