"""The model families, a file each. Start a family of your own from `LLAMA` or from `Family`."""

from megatron_bridge.families.llama import LLAMA
from megatron_bridge.families.spec import ConfigKey, Family

__all__ = ["LLAMA", "ConfigKey", "Family"]
