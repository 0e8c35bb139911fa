"""The record of which kernel computes each part of the model."""

from dataclasses import dataclass, field
from typing import Literal

from megatron.core.transformer import TransformerConfig

Mode = Literal["eager", "compiled"]


@dataclass(frozen=True)
class Kernels:
    """The same on all ranks. The defaults need neither a GPU nor a compiler."""

    loss: Mode = "eager"
    norm: Mode = "eager"
    swiglu: Mode = "eager"
    rotation: Mode = "eager"
    attention: str = "sdpa"
    """For whole rows: a key of `attention.WHOLE_ROWS`."""
    packed_attention: str = "sdpa"
    """For packed documents: a key of `attention.PACKED`, or "sdpa"."""
    experts: Literal["grouped", "sequential"] = "grouped"
    weight_gradients: Literal["in_place", "autograd"] = "in_place"

    @property
    def is_compiled(self) -> bool:
        return "compiled" in (self.loss, self.norm, self.swiglu, self.rotation)


@dataclass
class ConfigWithKernels(TransformerConfig):  # type: ignore[misc]
    """Megatron passes its config to every module it builds, so the config carries `kernels`."""

    kernels: Kernels = field(default_factory=Kernels)
    attn_logit_softcapping: float | None = None
    """Megatron-Core 0.21 has this field too."""
    final_logit_softcapping: float | None = None
