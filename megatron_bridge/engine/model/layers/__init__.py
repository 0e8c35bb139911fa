"""Subclasses of Megatron's modules for the layer spec: the same names, but our kernels."""
