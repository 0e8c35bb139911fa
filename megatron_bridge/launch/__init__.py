"""Launchers: local ranks for `--nproc`, and a wrapper around torchrun. Internal."""
