"""Megatron's modules for the layer spec, with the same parts and names, on our kernels."""
