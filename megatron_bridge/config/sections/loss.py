"""The recipe's `loss` section, and `Entry`, the form of one loss term or hook in a recipe."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from megatron_bridge.config.options import Options
from megatron_bridge.config.references import options_of, reference_of
from megatron_bridge.config.sections.base import Section

DTypePolicy = Literal["strict", "prediction_to_target", "target_to_prediction"]


def read_entry(written: object) -> object:
    """Normalise an entry. A Python object becomes a reference to its class, plus its options."""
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
    """Each term's options, under a built-in term's name or under any name with a `type`. A model
    that reads tokens has `cross_entropy` unless it is set to `false`."""
    normalize_weights: bool = False
    """Divide the terms' weights by their sum in each step."""
    dtype_policy: DTypePolicy = "prediction_to_target"
    """What to do when a prediction and its target differ in dtype: cast one to the other's dtype,
    or with `strict` raise an error. A term may override it."""

    @model_validator(mode="before")
    @classmethod
    def _from_python(cls, written: Any) -> Any:
        """Accept a `Term` or a `Loss` by duck typing, since `config` cannot import `losses`."""
        return written.__loss_section__() if hasattr(written, "__loss_section__") else written
