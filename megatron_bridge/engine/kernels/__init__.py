"""Faster ways to compute the layers and the loss, all of which a CPU can run too.

Each is made of torch's operators (`eager`), or is a plain formula given to `torch.compile`
(`compiled`). `selection` chooses among them, and `modules` puts them into Megatron's layer spec.
"""
