"""The `doctor` command: a health check of a machine or a cluster before training. Internal."""
