"""Seeded random mixes of features, and a trial of the three promises on each.

`features` draws a mix from a seed, `hooks` has the hooks that it may draw, and `trial` trains it.
"""
