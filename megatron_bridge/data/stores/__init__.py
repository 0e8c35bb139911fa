"""Tokens that can be read at any offset: the cache's, Megatron's, NumPy's and Zarr's."""
