"""Dynamic masking for masked language modelling (MLM), as in BERT and ESM-2."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.data.sampling.sampler import Draw
from megatron_bridge.data.sampling.samples import Sample
from megatron_bridge.data.tokenizers import Tokenizer
from megatron_bridge.errors import RecipeError
from megatron_bridge.seeds import derive_seed

# The shares of the selected tokens that become the mask token or a random one. The rest are kept.
_MASKED, _REPLACED = 0.8, 0.1


@dataclass(frozen=True)
class MLMMasking:
    """A sample's mask depends only on the seed and its `Draw.turns`, so no state is saved."""

    seed: int
    probability: float
    mask_id: int
    pad_id: int
    is_special: NDArray[np.bool_]
    """Indexed by token id."""
    replacements: NDArray[np.int64]

    @classmethod
    def of(cls, recipe: Recipe, tokenizer: Tokenizer, vocab_size: int) -> Self:
        model, data = recipe.model, recipe.data
        if (mask_id := tokenizer.named_ids.get("mask_token")) is None:
            raise RecipeError(
                f"data.tokenizer: {data.tokenizer} has no mask token, which the family "
                f"{model.family} trains with. Set it to esm2, or to another that has one."
            )
        if model.token_dropout and model.mask_token_id != mask_id:
            raise RecipeError(
                f"model.mask_token_id: it is {model.mask_token_id}, but the tokenizer's mask "
                f"token is {mask_id}. Set it to that."
            )
        if data.whole_documents is False:
            raise RecipeError(
                f"data.whole_documents: the family {model.family} reads only whole documents. "
                "Remove it. To fill the samples, set data.packing."
            )
        is_special = np.zeros(vocab_size, np.bool_)
        is_special[list(tokenizer.special_ids)] = True
        ordinary = np.flatnonzero(~is_special[: tokenizer.vocab_size])
        pad_id = tokenizer.named_ids.get("pad_token", 0)
        return cls(recipe.seed, data.mlm_probability, mask_id, pad_id, is_special, ordinary)

    def apply(self, draw: Draw, rows: Sequence[Sample | None]) -> list[Sample | None]:
        places = zip(rows, draw.keys.tolist(), draw.turns.tolist(), strict=True)
        return [
            row if row is None or row.is_masked else self._mask(row, key, turn)
            for row, key, turn in places
        ]

    def _mask(self, sample: Sample, key: int, turn: int) -> Sample:
        tokens = sample.tokens.astype(np.int64)
        # NumPy promises the same raw bits in every release, but not the same distributions.
        bits = np.random.PCG64(derive_seed(self.seed, "mask", key, turn))
        choice, action, pick = (bits.random_raw((len(tokens), 3)).T >> 11) * 2.0**-53
        chosen = (choice < self.probability) & ~self.is_special[tokens]
        if sample.loss_mask is not None:
            chosen &= sample.loss_mask != 0
        replaced = chosen & (action < _MASKED + _REPLACED)
        tokens[replaced] = self.replacements[(pick[replaced] * len(self.replacements)).astype(int)]
        tokens[chosen & (action < _MASKED)] = self.mask_id
        weights = chosen if sample.loss_mask is None else chosen * sample.loss_mask
        return sample._replace(tokens=tokens, loss_mask=weights, is_masked=True)
