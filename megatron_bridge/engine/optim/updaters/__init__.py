"""Runs any `torch.optim.Optimizer` class on a sharded model: on flat shards or whole matrices."""
