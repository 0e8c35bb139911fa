"""Checks that your hooks keep the three promises."""
