"""The types of transformers' models that can be imported and exported, one a file."""

from megatron_bridge.config.architectures.base import Architecture
from megatron_bridge.config.architectures.esm import ESM
from megatron_bridge.config.architectures.gpt2 import GPT2
from megatron_bridge.config.architectures.llama import LLAMA
from megatron_bridge.config.architectures.mistral import MISTRAL
from megatron_bridge.config.architectures.qwen2 import QWEN2
from megatron_bridge.config.architectures.qwen3 import QWEN3

ARCHITECTURES = {each.model_type: each for each in (GPT2, LLAMA, MISTRAL, QWEN2, QWEN3, ESM)}
"""A model that was trained from scratch is exported as the first that fits it."""

__all__ = ["ARCHITECTURES", "Architecture"]
