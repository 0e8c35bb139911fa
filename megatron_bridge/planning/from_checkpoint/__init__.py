"""Plans a start from a checkpoint: a resume, a branch, or `init_from`."""
