"""A run whose home is an object store: who owns it, its checkpoints, and its records."""
