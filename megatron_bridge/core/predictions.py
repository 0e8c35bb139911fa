"""What a model made of one microbatch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_bridge.core.batch import Batch


class Predictions(ABC):
    """Each value is computed when first asked for, and kept.

    With tensor parallelism that is a collective: ask for the same ones on every rank.
    """

    batch: Batch
    """The microbatch."""
    outputs: Mapping[str, Tensor]
    """By name, a row a sample. The built-in models give `hidden`, and a lone tensor is `output`."""

    @abstractmethod
    def logits(self) -> Tensor:
        """All the logits, in fp32. For a language model that is usually a step's largest tensor."""

    @abstractmethod
    def cross_entropy(self) -> Tensor:
        """Of each token, shaped like `batch.loss_mask`."""

    @abstractmethod
    def logsumexp(self) -> Tensor:
        """Of each token's logits."""

    @abstractmethod
    def mean_logit(self) -> Tensor:
        """The mean of each token's logits."""
