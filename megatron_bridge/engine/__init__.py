"""Megatron-Core behind a few classes: ranks, model, pipeline and optimizer. Internal."""

from megatron_bridge.core.garbage import collector_paused
from megatron_bridge.engine.quiet import import_megatron_quietly

with collector_paused():  # imports make many objects and no garbage
    import_megatron_quietly()
