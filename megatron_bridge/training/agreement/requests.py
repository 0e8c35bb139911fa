"""What hooks can ask the ranks to do together.

Requests with the same effect are equal, whatever reason they give, so the ranks send each once.
"""

from dataclasses import dataclass, field

from megatron_bridge.config.secrets import masked
from megatron_bridge.config.sections.base import Split
from megatron_bridge.convert.export import ExportRequest
from megatron_bridge.core.run import Activity, Ranks
from megatron_bridge.core.saved_state import RateSetting, StoredRate


@dataclass(frozen=True, kw_only=True)
class Request:
    hook: str | None = None
    """The hook that asked, or None for the trainer itself."""
    event: str | None = None
    """The event that the hook was handling."""

    @property
    def subject(self) -> object | None:
        """What the request sets, if a later one may replace it. Ranks must ask for one value."""
        return None

    @property
    def call(self) -> str:
        """How the hook asked, for a request with a `subject`."""
        return type(self).__name__


@dataclass(frozen=True)
class Skip(Request):
    reason: str = field(compare=False)


@dataclass(frozen=True)
class Evaluate(Request):
    split: Split
    samples: int
    weights: str


@dataclass(frozen=True)
class Query(Request):
    """A question to the model."""

    name: str
    weights: str
    tokens: str = field(repr=False)
    """Rows of token ids, as `token_rows.pack` gives them."""


@dataclass(frozen=True)
class Score(Query):
    """Its rows are each pair's context and then its continuation."""

    @property
    def call(self) -> str:
        return f"request_scores({self.name!r})"


@dataclass(frozen=True)
class Generate(Query):
    prompts: str = field(repr=False)
    """As the hook gave them, in JSON."""
    max_tokens: int
    temperature: float

    @property
    def call(self) -> str:
        return f"request_generation({self.name!r})"


@dataclass(frozen=True)
class LogText(Request):
    name: str
    text: str


@dataclass(frozen=True)
class Save(Request):
    tag: str | None
    background: bool


@dataclass(frozen=True)
class SaveDone(Request):
    """The main rank has seen an async save finish."""


@dataclass(frozen=True)
class FolderLost(Request):
    """The main rank has seen that the run's folder is not this job's any more."""


@dataclass(frozen=True)
class Delete(Request):
    step: int


@dataclass(frozen=True)
class ExportAtEnd(Request):
    export: ExportRequest


@dataclass(frozen=True)
class RollBack(Request):
    reason: str = field(compare=False)
    skip_data: bool
    before: int


@dataclass(frozen=True)
class Stop(Request):
    reason: str = field(compare=False)
    requeue: bool


@dataclass(frozen=True)
class SetRate(Request):
    setting: RateSetting
    match: str | None
    value: float
    step: int
    """The step in which it was made. It takes effect in the next, however early the ranks hear."""

    @property
    def subject(self) -> object:
        return self.hook, self.setting, self.match, self.step

    @property
    def call(self) -> str:
        return f"request_{self.setting}({self.value!r}, match={self.match!r})"

    def as_stored(self) -> StoredRate:
        return StoredRate(hook=self.hook, setting=self.setting, match=self.match, value=self.value)


@dataclass(frozen=True)
class Steer(Request):
    """A change to the order of the data."""

    step: int
    """The last step that it leaves as it is, however early the ranks hear."""


@dataclass(frozen=True)
class SetBlend(Steer):
    weights: tuple[tuple[str, float], ...]
    """The sources whose weight is not 0, in the recipe's order."""

    @property
    def subject(self) -> object:
        return self.hook, "blend", self.step

    @property
    def call(self) -> str:
        return f"request_blend({dict(self.weights)})"


@dataclass(frozen=True)
class SkipData(Steer):
    samples: int


def with_author(reason: str, activity: Activity, ranks: Ranks) -> str:
    """Add which hook and rank gave a reason, since a request may come from one rank alone."""
    who = [activity.hook] if activity.hook else []
    if ranks.world_size > 1:
        who.append(f"rank {ranks.rank}")
    return masked(f"{reason} ({', '.join(who)})" if who else str(reason))
