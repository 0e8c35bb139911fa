"""The goldfish loss: a model cannot recite a text if some of its tokens are never trained on."""

import torch
from pydantic import Field

from megatron_bridge import Hook, events

__all__ = ["Goldfish"]

_PRIME = 2**31 - 1


class Goldfish(Hook):
    """Leave some tokens out of the loss: the same ones wherever a passage comes up."""

    needs_every_step = True

    one_in: int = Field(default=4, ge=2)
    """One token in this many is left out."""
    context: int = Field(default=13, ge=1)
    """How many of the tokens before it decide whether a token is left out."""

    def left_out(self, tokens: torch.Tensor) -> torch.Tensor:
        """True where the next token is left out. It depends on the text alone, not the layout."""
        padded = torch.nn.functional.pad(tokens, (self.context - 1, 0))
        digest = torch.zeros_like(tokens)
        for earlier in padded.unfold(1, self.context, 1).unbind(-1):
            digest = (digest + earlier + 1) * 48271 % _PRIME
        return digest % self.one_in == 0

    def on_forward_start(self, event: events.ForwardStart) -> None:
        event.batch.loss_mask.masked_fill_(self.left_out(event.batch.tokens), 0)
