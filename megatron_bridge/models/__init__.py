"""The model families, and their initial weights."""
