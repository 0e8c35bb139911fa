"""The built-in optimizers. Each is a plain `torch.optim.Optimizer`, as one of your own would be."""

from megatron_bridge.optimizers.muon import Muon

__all__ = ["Muon"]
