"""Builds a run from a recipe, and trains it. Internal."""
