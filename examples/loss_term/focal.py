"""An extra loss term, which puts more weight on the tokens that the model finds hard."""

from pydantic import Field
from torch import Tensor

from megatron_bridge.losses import Predictions, Term


class Focal(Term):
    """The cross-entropy times `(1 - p) ** gamma`, where `p` is the right token's probability."""

    gamma: float = Field(default=2.0, ge=1)
    """The larger, the less an easy token counts."""

    def per_token(self, predictions: Predictions) -> Tensor:
        # Unlike logits(), this never holds a value for each word of the vocabulary.
        cross_entropy = predictions.cross_entropy()
        miss = 1 - (-cross_entropy).exp()
        return miss.clamp(min=0) ** self.gamma * cross_entropy
