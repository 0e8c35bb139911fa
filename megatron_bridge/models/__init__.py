"""Builds a model from a recipe, initialises it, and maps its weights to transformers'. Internal."""
