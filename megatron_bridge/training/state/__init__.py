"""Saves and restores a run: checkpoints, resumes, rollbacks and starting weights."""
