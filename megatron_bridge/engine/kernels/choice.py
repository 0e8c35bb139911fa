"""Which kernel computes each part of the model."""

from dataclasses import dataclass, field
from typing import Literal

from megatron.core.transformer import TransformerConfig

Mode = Literal["eager", "compiled"]
COMPILABLE = ("loss", "norm", "swiglu", "rotation")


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
    """For documents within rows: a key of `attention.PACKED`."""
    experts: Literal["grouped", "sequential"] = "grouped"
    weight_gradients: Literal["in_place", "autograd"] = "in_place"

    @property
    def is_compiled(self) -> bool:
        return any(getattr(self, part) == "compiled" for part in COMPILABLE)


@dataclass
class ConfigWithKernels(TransformerConfig):  # type: ignore[misc]
    """Megatron hands its config to every module that it builds, and so the choice goes there."""

    kernels: Kernels = field(default_factory=Kernels)
