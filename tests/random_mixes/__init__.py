"""Seeded random mixes of features, and a trial of the three promises on each.

`features` draws a mix from a seed, with parts from `hooks` and `modules`, and `trial` trains it.
"""
