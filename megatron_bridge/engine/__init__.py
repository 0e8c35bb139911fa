"""Megatron-Core behind a few classes: the ranks, the model, the pipeline and the optimizer."""

from megatron_bridge.engine.quiet import import_megatron_quietly

import_megatron_quietly()
