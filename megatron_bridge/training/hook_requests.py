"""The methods of `Run` that ask the ranks for something. Each checks its arguments at once."""

import math
from collections.abc import Mapping
from pathlib import Path

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.base import Split
from megatron_bridge.config.units import parse_count
from megatron_bridge.convert.export import ExportRequest
from megatron_bridge.convert.export_checks import ModelContents
from megatron_bridge.core.names import matching_trained
from megatron_bridge.core.parameter_state import LIVE
from megatron_bridge.core.precision import DType
from megatron_bridge.core.progress import SavedCheckpoint
from megatron_bridge.core.run import (
    Activity,
    ExportFormat,
    Ranks,
)
from megatron_bridge.core.saved_state import RateSetting
from megatron_bridge.engine.engine import BuiltModel, Engine
from megatron_bridge.errors import InputError, suggest
from megatron_bridge.storage.urls import refuse_urls
from megatron_bridge.training.agreement.exchange import Agreement
from megatron_bridge.training.agreement.requests import (
    Delete,
    Evaluate,
    ExportAtEnd,
    Request,
    RollBack,
    Save,
    SetRate,
    Stop,
    with_author,
)
from megatron_bridge.training.state.progress import RunProgress


class HookRequests:
    """The base of `HookRun`, which sets these attributes."""

    recipe: Recipe
    ranks: Ranks
    activity: Activity
    split_sizes: Mapping[Split, int | None]
    _progress: RunProgress
    _agreement: Agreement
    _built: BuiltModel | None

    def request_eval(
        self, *, split: Split = "valid", samples: int | None = None, weights: str | None = None
    ) -> None:
        if weights not in (None, LIVE, *self._state_names()):
            hint = suggest(str(weights), [LIVE, *self._state_names()])
            raise InputError(f"there are no weights called {weights!r}. {hint}")
        if split not in self.split_sizes:
            raise InputError(
                f"this run has no {split!r} data, only {', '.join(self.split_sizes)}. "
                "Set data.valid, data.test or data.split."
            )
        if (size := self.split_sizes[split]) is None:
            raise InputError("a stream cannot be evaluated on. Give some of it as data.valid.")
        count = size if samples is None else min(parse_count(samples), size)
        if count < 1:
            raise InputError(f"an evaluation needs at least one sample, not {samples}.")
        self._ask(Evaluate(split, count, weights or LIVE))

    def request_save(self, *, tag: str | None = None, background: bool = True) -> None:
        if tag is not None and not (isinstance(tag, str) and tag):
            raise InputError(f"a tag is a string with something in it, not {tag!r}.")
        self._ask(Save(tag, bool(background)))

    def request_lr_scale(self, factor: float, match: str = "*") -> None:
        self._ask(self._rate_request("lr_scale", factor, "*" if match is None else match))

    def request_weight_decay(self, value: float, match: str | None = None) -> None:
        self._ask(self._rate_request("weight_decay", value, match))

    def expect_saves(self) -> None:
        self._progress.expects_saves = True

    def request_delete(self, checkpoint: SavedCheckpoint) -> None:
        self._ask(Delete(checkpoint.step))

    def export_at_end(
        self,
        path: Path,
        *,
        weights: str = LIVE,
        format: ExportFormat = "huggingface",
        dtype: DType | None = None,
        ignore_patches: bool = False,
    ) -> None:
        refuse_urls(path)
        export = ExportRequest(
            out=Path(path).absolute(),
            weights=weights,
            format=format,
            dtype=dtype,
            ignore_patches=ignore_patches,
            run_dir=self.recipe.run_dir,
        )
        export.check(self._state_names())
        ModelContents.of_model(self._engine.model, self.recipe).check(format, ignore_patches)
        self._ask(ExportAtEnd(export))

    def request_rollback(
        self, reason: str, *, skip_data: bool = True, before: int | None = None
    ) -> None:
        before = self._progress.now.step if before is None else min(before, self._progress.now.step)
        reason = with_author(reason, self.activity, self.ranks)
        self._ask(RollBack(reason, bool(skip_data), int(before)))

    def request_stop(self, reason: str, *, requeue: bool = False) -> None:
        self._ask(Stop(with_author(reason, self.activity, self.ranks), bool(requeue)))

    def _ask(self, request: Request) -> None:
        self._agreement.ask(request, self.activity)

    def _rate_request(self, setting: RateSetting, value: float, match: str | None) -> SetRate:
        is_number = hasattr(value, "__float__") and not isinstance(value, bool)
        if not (is_number and 0 <= float(value) < math.inf and isinstance(match, str | None)):
            raise InputError(
                f"request_{setting} takes a finite number of at least 0 and then a pattern, "
                f"not {value!r:.40} and {match!r:.40}."
            )
        if match is not None:
            model = self._engine.model
            matching_trained(match, model.shapes, model.trainable_names)
        return SetRate(setting, match and str(match), float(value), self._progress.now.step)

    def _state_names(self) -> list[str]:
        return list(self._built.states) if isinstance(self._built, Engine) else []

    @property
    def _engine(self) -> BuiltModel:
        if self._built is None:
            raise InputError("there is no model yet. Use on_model_built or a later event.")
        return self._built
