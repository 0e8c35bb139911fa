"""One microbatch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


class Batch(dict[str, "Tensor"]):
    """Named tensors on the run's device, with a row a sample.

    A hook may edit them in place, or assign `batch["labels"] = ...`, keeping their shapes.
    """

    __slots__ = ()

    @property
    def tokens(self) -> Tensor:
        """The inputs, `[samples, seq_length]`."""
        return self["tokens"]

    @property
    def labels(self) -> Tensor:
        """The token to predict at each position. A negative label leaves its token out."""
        return self["labels"]

    @property
    def loss_mask(self) -> Tensor:
        """1.0 where a token counts towards the loss, 0.0 where it does not."""
        return self["loss_mask"]

    @property
    def position_ids(self) -> Tensor:
        """Each token's position. In a packed row it restarts at 0 with each document."""
        return self["position_ids"]

    @property
    def document_lengths(self) -> Tensor | None:
        """The lengths of the documents in each packed row, or None. No attention crosses them.

        It is int64, `[samples, most documents in a row]` with zeros on the right, and stays on the
        CPU. Each row sums to `seq_length`: a padded tail counts as a document. In `ForwardStart` a
        hook may add, reshape or remove it. An encoder always gets it, to keep padding out of sight.
        """
        return self.get("document_lengths")

    @property
    def sample_ids(self) -> Tensor:
        """Each row's index in its split. A row that only pads an evaluation has -1."""
        return self["sample_ids"]

    @property
    def source_ids(self) -> Tensor:
        """Each row's index among its split's sources. A row that only pads has -1."""
        return self["source_ids"]

    def clone(self) -> Batch:
        """A copy with tensors of its own."""
        return Batch({name: tensor.clone() for name, tensor in self.items()})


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
