"""Wraps Megatron-Core: process groups, the model, the pipeline and the optimizer. Internal."""

from megatron_bridge.engine.compat.quiet import import_megatron_quietly
from megatron_bridge.garbage_collection import importing

with importing():
    import_megatron_quietly()
