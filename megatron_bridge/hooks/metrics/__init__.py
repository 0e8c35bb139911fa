"""Hooks that compute metrics, and show or store them."""
