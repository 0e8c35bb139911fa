"""Lets Megatron-Core run on a CPU, and under each supported version."""
