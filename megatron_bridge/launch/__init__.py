"""Starts ranks. Internal."""
