"""Our own stored formats: checkpoints, their resharding, and the run folder. Internal."""
