"""The recipe's `optimizer` section: the optimizer's class, its rates and the parameter groups."""

from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from megatron_bridge import limits
from megatron_bridge.config.options import unwritable_problems
from megatron_bridge.config.references import as_reference
from megatron_bridge.config.sections.base import NonNegative, Positive, Probability, Section
from megatron_bridge.errors import refuse, suggest

ADAMW, MUON = "adamw", "muon"
ADAM_KEYS = ("betas", "eps")


def read_optimizer_name(written: object) -> object:
    if isinstance(written, str) and ":" not in written and written not in (ADAMW, MUON):
        raise ValueError(
            f"no optimizer is called {written!r:.60}. {suggest(written, [ADAMW, MUON])} Name any "
            "other by its class, as in torch.optim:SGD or my_optimizers.py:Soap."
        )
    return as_reference(written)


OptimizerName = Annotated[str, BeforeValidator(read_optimizer_name)]


class _TakesOptions(Section):
    @field_validator("options", mode="before", check_fields=False)
    @classmethod
    def _check_options(cls, written: object) -> object:
        if not isinstance(written, dict):
            return {} if written is None else written
        problems = [each for key in written for each in unwritable_problems(written[key], key)]
        for key, value in written.items():
            if _has_own_key(key, value):
                problems.append(f"{key} has a key of its own. Set optimizer.{key} instead.")
        refuse(problems)
        return written


def _has_own_key(key: str, value: object) -> bool:
    """Not Adan's three betas or Adafactor's two epsilons, which the recipe's keys cannot hold."""
    length = len(value) if isinstance(value, list | tuple) else None
    if key == "betas":
        return length == 2
    return key in ("lr", "weight_decay") or (key == "eps" and length is None)


class ParameterGroup(_TakesOptions):
    """A parameter group: another optimizer, learning rate or weight decay for some parameters."""

    match: str
    """A glob over parameter names, such as `decoder.layers.*.mlp.*`."""
    lr_mult: NonNegative = 1.0
    """Multiplies the learning rate of the parameters that match."""
    weight_decay: NonNegative | None = None
    """Overrides `optimizer.weight_decay` for every match, including norms and biases."""
    name: OptimizerName | None = None
    """The optimizer of this group. It then inherits no `options`, and not `elementwise`."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for this group. Without a `name`, they are added to `optimizer.options`."""
    elementwise: bool | None = None
    """Like `optimizer.elementwise`, for this group."""

    @model_serializer(mode="wrap")
    def _without_unused_keys(self, serialise: SerializerFunctionWrapHandler) -> Any:
        """So that a group from the first release does not count as changed at a resume."""
        unused = [k for k in ("name", "options", "elementwise") if getattr(self, k) in (None, {})]
        return {key: value for key, value in serialise(self).items() if key not in unused}


class OptimizerConfig(_TakesOptions):
    name: OptimizerName = ADAMW
    """`adamw` (fused), `muon`, or any `torch.optim.Optimizer` class, such as `torch.optim:SGD` or
    `my_optimizers.py:Soap`. Its state is sharded across the ranks."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The class's keyword arguments, other than `lr`, `betas`, `eps` and `weight_decay`."""
    elementwise: bool | None = None
    """Whether the class treats each element alone, so that it can update flat shards with no extra
    communication. By default it is true for torch's SGD, Adam and the like."""
    lr: NonNegative = 4e-4
    """The peak learning rate, reached at the end of the warm-up."""
    min_lr: NonNegative = 0.0
    """The learning rate at the end of the decay. At most `lr`."""
    betas: tuple[Probability, Probability] = (0.9, 0.95)
    """Adam's beta1 and beta2, the decay rates of the first and second moments. Each is below 1.
    A class other than `adamw` keeps its own default unless this is set."""
    eps: Positive = 1e-8
    """Adam's epsilon, which is added to the denominator. A class other than `adamw` keeps its own
    default unless this is set."""
    weight_decay: NonNegative = 0.1
    """Weight decay, which `adamw` and `muon` decouple. It is not applied to norms and biases."""
    clip_grad: NonNegative = 1.0
    """Gradient clipping: the maximum global gradient norm. 0 turns clipping off."""
    groups: tuple[ParameterGroup, ...] = ()
    """Parameter groups with their own optimizer, learning-rate multiplier or weight decay. A
    parameter belongs to the first group that matches it."""

    @property
    def is_only_adamw(self) -> bool:
        return {self.name, *(group.name or self.name for group in self.groups)} == {ADAMW}

    @model_validator(mode="before")
    @classmethod
    def _null_unsets(cls, written: object) -> object:
        if not isinstance(written, dict):
            return written
        return {k: v for k, v in written.items() if v is not None or k not in ADAM_KEYS}

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        limits.GROUPS.check(len(self.groups), "groups")
        if self.min_lr > self.lr:
            raise ValueError(f"min_lr ({self.min_lr}) is above lr ({self.lr}). Lower min_lr.")
        return self

    @model_serializer(mode="wrap")
    def _keep_unset_keys_unset(self, serialise: SerializerFunctionWrapHandler) -> Any:
        """Once written out, AdamW's defaults would replace another class's own."""
        unset = () if self.is_only_adamw else set(ADAM_KEYS) - self.model_fields_set
        return {key: value for key, value in serialise(self).items() if key not in unset}
