"""Fast kernels for the layers and the loss. Each can also run on a CPU.

A kernel is either written with torch's operators (`eager`) or is a formula for `torch.compile`
(`compiled`). `selection` chooses among them, and the modules in `model/layers` call them.
"""
