"""Hooks for preemption, hangs, loss spikes and silent numeric faults."""
