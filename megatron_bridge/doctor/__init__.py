"""Checks a machine or a cluster before a run is spent on it. Internal."""
