"""Faster ways to compute the layers, from torch's own kernels: none needs a compiler.

Each hands `torch.compile` the plain formula instead, which it fuses better itself.
"""
