"""Megatron-Core behind a few classes: ranks, model, pipeline and optimizer. Internal."""

from megatron_bridge.engine.quiet import import_megatron_quietly

import_megatron_quietly()
