"""From a checkpoint to what other programs load. All of it runs in one process."""
