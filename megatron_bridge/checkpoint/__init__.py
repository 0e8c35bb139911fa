"""Our own checkpoint format: writing, committing, listing and resharding, and the run folder."""
