"""Evaluation, during a run or of a checkpoint."""
