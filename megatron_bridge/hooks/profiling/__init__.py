"""Hooks that measure where a run's time goes."""
