"""The recipe's `scheduler` section: the learning rate's warm-up and decay."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from megatron_bridge.config.references import as_reference
from megatron_bridge.config.sections.base import Fraction, Probability, Section, keys_given
from megatron_bridge.config.units import Count, PositiveCount
from megatron_bridge.errors import refuse, suggest

STYLES = ("constant", "linear", "cosine", "inverse-square-root", "WSD")
STYLE_SPELLINGS = {"wsd": "WSD", "inverse_square_root": "inverse-square-root"}
_PHASES = ("lr_warmup", "lr_decay", "lr_wsd_decay")


def read_style(written: object) -> object:
    if not isinstance(written, str) or ":" in written:
        return as_reference(written)
    if (style := STYLE_SPELLINGS.get(written, written)) not in STYLES:
        raise ValueError(
            f"there is no style {written!r:.60}. {suggest(written, STYLES)} "
            "Name a function of your own as file.py:function."
        )
    return style


class SchedulerConfig(Section):
    """The learning-rate schedule. Set each length by one key, and do not mix iters and samples."""

    lr_decay_style: Annotated[str, BeforeValidator(read_style)] = "cosine"
    """The learning-rate decay: `constant`, `linear`, `cosine`, `inverse-square-root`, `WSD`
    (warmup-stable-decay: constant until a final decay), or `file.py:function`. The function gets
    the decay's progress from 0 to 1, and returns 1 for `lr` and 0 for `min_lr`."""
    lr_warmup_iters: Count | None = None
    """The length in updates of a linear learning-rate warm-up from 0. By default there is none."""
    lr_warmup_samples: Count | None = None
    """The warm-up length in samples."""
    lr_warmup_fraction: Probability | None = None
    """The warm-up length as a fraction of the decay length, below 1."""
    lr_decay_iters: PositiveCount | None = None
    """The decay length: the number of updates from the start of the run until the learning rate
    reaches `min_lr`. If no decay length is set, it is the whole run."""
    lr_decay_samples: PositiveCount | None = None
    """The decay length in samples, counted from the start of the run."""
    lr_decay_fraction: Annotated[Fraction, Field(gt=0)] | None = None
    """The decay length as a fraction of the run, up to 1."""
    lr_wsd_decay_iters: PositiveCount | None = None
    """The length of WSD's final decay (cooldown) in updates. It ends at the decay length. `WSD`
    requires a final-decay length, and other styles refuse one."""
    lr_wsd_decay_samples: PositiveCount | None = None
    """The length of WSD's final decay in samples."""
    lr_wsd_decay_fraction: Annotated[Fraction, Field(gt=0)] | None = None
    """The length of WSD's final decay as a fraction of the decay length, up to 1."""
    lr_wsd_decay_style: Literal["linear", "cosine", "exponential", "minus_sqrt"] = "linear"
    """The shape of WSD's final decay."""

    def given_in(self, unit: Literal["iters", "samples"]) -> list[str]:
        return keys_given(self, *(f"{phase}_{unit}" for phase in _PHASES))

    def given_for(self, phase: str) -> list[str]:
        return keys_given(self, *(f"{phase}_{unit}" for unit in ("iters", "samples", "fraction")))

    @model_validator(mode="after")
    def _lengths_agree(self) -> Self:
        problems = [
            f"{' and '.join(given)} give the same length. Keep one, and set the rest to null."
            for phase in _PHASES
            if len(given := self.given_for(phase)) > 1
        ]
        iters, samples = self.given_in("iters"), self.given_in("samples")
        if iters and samples and not problems:
            problems.append(
                f"{iters[0]} counts iterations but {samples[0]} counts samples. Use one unit."
            )
        wsd = self.given_for("lr_wsd_decay")
        if self.lr_decay_style == "WSD" and not wsd:
            problems.append(
                "WSD needs the length of its final decay. "
                "Set lr_wsd_decay_iters, lr_wsd_decay_samples or lr_wsd_decay_fraction."
            )
        if self.lr_decay_style != "WSD" and wsd:
            problems.append(f"{wsd[0]} needs lr_decay_style: WSD. Set that, or remove it.")
        refuse(problems)
        return self
