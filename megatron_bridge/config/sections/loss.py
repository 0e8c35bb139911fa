"""The recipe's `loss` section, and the entries that it shares in form with `hooks`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from megatron_bridge.config.options import Options
from megatron_bridge.config.references import options_of, reference_of
from megatron_bridge.config.sections.base import Section

DTypePolicy = Literal["strict", "prediction_to_target", "target_to_prediction"]


def read_entry(written: object) -> object:
    """An object from Python becomes the name of its class and its options."""
    if written is None or written is True:
        return {}
    if written is False or isinstance(written, dict):
        return written
    if isinstance(written, Options):
        return {"type": reference_of(type(written)), **options_of(written)}
    raise ValueError(f"expected its options, true or false, not {written!r}")


Entry = Annotated[dict[Any, Any] | Literal[False], BeforeValidator(read_entry)]


class LossConfig(Section):
    terms: dict[str, Entry] = Field(default_factory=dict)
    """The options of each term, under a built-in's name or under any name with a `type`. A model
    that reads tokens has `cross_entropy` unless that is `false`."""
    normalize_weights: bool = False
    """Divide the weights by their sum, at each step."""
    dtype_policy: DTypePolicy = "prediction_to_target"
    """What to do when a prediction and its target differ in type: convert one to the other's, or
    with `strict` fail. A term may set its own."""

    @model_validator(mode="before")
    @classmethod
    def _from_python(cls, written: Any) -> Any:
        """A `Term` or a `Loss`, which this layer cannot import."""
        return written.__loss_section__() if hasattr(written, "__loss_section__") else written
