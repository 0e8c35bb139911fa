"""Devices, the rendezvous, process groups, and how tensors are sharded over ranks."""
