"""The methods of `Run` that ask the ranks for something. Each checks its arguments at once."""

import json
import math
from collections.abc import Iterable, Mapping
from numbers import Integral
from pathlib import Path

from megatron_bridge.config.recipe import Recipe
from megatron_bridge.config.sections.base import Split
from megatron_bridge.config.units import parse_count
from megatron_bridge.convert.export import ExportRequest
from megatron_bridge.convert.export_checks import ModelContents
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.names import matching_trained
from megatron_bridge.core.parameter_state import LIVE
from megatron_bridge.core.precision import DType
from megatron_bridge.core.progress import SavedCheckpoint
from megatron_bridge.core.run import (
    Activity,
    ExportFormat,
    Prompt,
    Ranks,
    TextOrTokens,
)
from megatron_bridge.core.saved_state import RateSetting
from megatron_bridge.data.records.values import replace_surrogates
from megatron_bridge.data.sources.corpus import Corpus
from megatron_bridge.engine.engine import BuiltModel, Engine
from megatron_bridge.errors import InputError
from megatron_bridge.storage.urls import refuse_urls
from megatron_bridge.training.agreement.exchange import Agreement
from megatron_bridge.training.agreement.requests import (
    Delete,
    Evaluate,
    ExportAtEnd,
    Generate,
    LogText,
    Request,
    RollBack,
    Save,
    Score,
    SetBlend,
    SetRate,
    SkipData,
    Stop,
    with_author,
)
from megatron_bridge.training.queries.encoding import QueryEncoder, check_weights
from megatron_bridge.training.queries.row_limits import RowLimits
from megatron_bridge.training.queries.token_rows import pack
from megatron_bridge.training.state.progress import RunProgress
from megatron_bridge.training.state.steering import checked_weights

_AFTER_THE_LOOP = ("LoopEnd", "Failure", "TrainEnd")
# Positions in the order are 64-bit integers.
_LONGEST_SKIP = 10**12


class HookRequests:
    """The base of `HookRun`, which sets these attributes."""

    recipe: Recipe
    ranks: Ranks
    activity: Activity
    split_sizes: Mapping[Split, int | None]
    hooks: Mapping[str, Hook]
    _corpus: Corpus
    _encoder: QueryEncoder
    _progress: RunProgress
    _agreement: Agreement
    _built: BuiltModel | None

    def request_eval(
        self, *, split: Split = "valid", samples: int | None = None, weights: str | None = None
    ) -> None:
        check_weights(LIVE if weights is None else weights, self._state_names())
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

    def request_scores(
        self, name: str, pairs: Iterable[tuple[TextOrTokens, TextOrTokens]], *, weights: str = LIVE
    ) -> None:
        limits = self._check_query(name, weights)
        self._ask(Score(name, weights, pack(self._encoder.pairs(pairs, limits))))

    def request_generation(
        self,
        name: str,
        prompts: Iterable[Prompt],
        *,
        max_tokens: int = 64,
        temperature: float = 0.0,
        weights: str = LIVE,
    ) -> None:
        limits = self._check_query(name, weights)
        if isinstance(max_tokens, bool) or not isinstance(max_tokens, Integral) or max_tokens < 1:
            raise InputError(f"max_tokens is a whole number of at least 1, not {max_tokens!r:.40}.")
        if not _is_amount(temperature):
            raise InputError(
                f"temperature is a finite number of at least 0, not {temperature!r:.40}."
            )
        encoded = self._encoder.prompts(prompts, limits)
        request = Generate(
            name,
            weights,
            tokens=pack([each.tokens for each in encoded]),
            prompts=json.dumps([each.given for each in encoded]),
            max_tokens=int(max_tokens),
            temperature=float(temperature),
        )
        self._ask(request)

    def log_text(self, name: str, text: str) -> None:
        if not (isinstance(name, str) and name and isinstance(text, str)):
            raise InputError(
                f"log_text takes a name and then a text, not {name!r:.40} and {text!r:.40}."
            )
        if self.activity.event in _AFTER_THE_LOOP:
            raise InputError("no MetricsReady will show this text. Log it in on_last_step.")
        self._ask(LogText(replace_surrogates(name), replace_surrogates(text)))

    def request_save(self, *, tag: str | None = None, background: bool = True) -> None:
        if tag is not None and not (isinstance(tag, str) and tag):
            raise InputError(f"a tag is a string with something in it, not {tag!r}.")
        self._ask(Save(tag, bool(background)))

    def request_lr_scale(self, factor: float, match: str = "*") -> None:
        self._ask(self._rate_request("lr_scale", factor, "*" if match is None else match))

    def request_weight_decay(self, value: float, match: str | None = None) -> None:
        self._ask(self._rate_request("weight_decay", value, match))

    def request_blend(self, weights: Mapping[str, float]) -> None:
        step = self._step_of_steering()
        if not isinstance(weights, Mapping):
            raise InputError(
                "request_blend takes weights by the sources' names, as in "
                f"{{'web': 0.3, 'code': 0.7}}, not {weights!r:.60}."
            )
        for name, weight in weights.items():
            if not _is_amount(weight):
                raise InputError(
                    f"request_blend: the weight of {name!r:.40} is {weight!r:.40}. "
                    "Give a finite number of at least 0."
                )
        given = {name: float(weight) for name, weight in weights.items()}
        self._ask(SetBlend(step, checked_weights(given, self._corpus)))

    def request_skip_data(self, samples: int) -> None:
        step = self._step_of_steering()
        is_whole = isinstance(samples, Integral) and not isinstance(samples, bool)
        if not (is_whole and 0 <= samples <= _LONGEST_SKIP):
            raise InputError(
                f"request_skip_data takes a whole number of samples from 0 to {_LONGEST_SKIP:,}, "
                f"not {samples!r:.40}."
            )
        self._ask(SkipData(step, int(samples)))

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

    def _check_query(self, name: str, weights: str) -> RowLimits:
        if not (isinstance(name, str) and name):
            raise InputError(f"a query's first argument is its name, not {name!r:.40}.")
        if not isinstance(self._built, Engine):
            raise InputError("the model cannot answer yet. Use on_train_start or a later event.")
        if self.activity.event in _AFTER_THE_LOOP:
            raise InputError("the model can no longer answer. Ask in on_last_step.")
        # A hook such as the EMA may yet create the state of its name, later in this same event.
        if not (self.activity.event == "TrainStart" and weights in list(self.hooks)):
            check_weights(weights, self._state_names())
        return RowLimits.of(self.recipe, self._built.model)

    def _step_of_steering(self) -> int:
        if self.activity.event in ("LastStep", *_AFTER_THE_LOOP):
            raise InputError("this job reads no more data. Ask in on_step_end or earlier.")
        return self._progress.step_of_requests

    def _rate_request(self, setting: RateSetting, value: float, match: str | None) -> SetRate:
        if not (_is_amount(value) and isinstance(match, str | None)):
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


def _is_amount(value: float) -> bool:
    is_number = hasattr(value, "__float__") and not isinstance(value, bool)
    return is_number and 0 <= float(value) < math.inf
