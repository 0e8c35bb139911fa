"""The Hugging Face model types that can be imported and exported, one per file."""

from megatron_bridge.families.architecture import Architecture
from megatron_bridge.families.esm import ESM
from megatron_bridge.families.gpt2 import GPT2
from megatron_bridge.families.llama import LLAMA
from megatron_bridge.families.mistral import MISTRAL
from megatron_bridge.families.qwen2 import QWEN2
from megatron_bridge.families.qwen3 import QWEN3

ARCHITECTURES = {each.model_type: each for each in (GPT2, LLAMA, MISTRAL, QWEN2, QWEN3, ESM)}
"""A model that was trained from scratch is exported as the first that fits it."""

__all__ = ["ARCHITECTURES", "Architecture"]
