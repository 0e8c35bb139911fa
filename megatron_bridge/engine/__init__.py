"""Megatron-Core behind a few classes: ranks, model, pipeline and optimizer. Internal."""

from megatron_bridge.core.garbage import importing
from megatron_bridge.engine.quiet import import_megatron_quietly

with importing():
    import_megatron_quietly()
