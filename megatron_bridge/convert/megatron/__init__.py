"""Import and export of weights in Megatron's distributed checkpoint format, `torch_dist`."""
