"""How the ranks agree on hooks' requests, and reduce their metrics."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from megatron_bridge.config.sections.base import Split
from megatron_bridge.convert.export import ExportRequest
from megatron_bridge.core.run import Activity, Ranks
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.errors import InputError
from megatron_bridge.training.metrics import MetricBuffer, MetricKey, Tally


@dataclass(frozen=True)
class Skip:
    reason: str


@dataclass(frozen=True)
class Evaluate:
    split: Split
    samples: int
    weights: str


@dataclass(frozen=True)
class Save:
    tag: str | None
    background: bool


@dataclass(frozen=True)
class SaveDone:
    """The main rank has seen an async save finish."""


@dataclass(frozen=True)
class Delete:
    step: int


@dataclass(frozen=True)
class RollBack:
    reason: str
    skip_data: bool
    before: int


@dataclass(frozen=True)
class Stop:
    reason: str
    requeue: bool


Request = Skip | Evaluate | Save | SaveDone | Delete | ExportRequest | RollBack | Stop
R = TypeVar("R", bound=Request)

_HAS_NEWS, _CLOCK, _FIRST_METRIC = range(3)


def with_author(reason: str, activity: Activity, ranks: Ranks) -> str:
    """Add which hook and rank gave a reason, since a request may come from one rank alone."""
    who = [activity.hook] if activity.hook else []
    if ranks.world_size > 1:
        who.append(f"rank {ranks.rank}")
    return f"{reason} ({', '.join(who)})" if who else str(reason)


class Agreement:
    """An exchange is one small collective: a row of numbers from each rank.

    The row holds a flag, the clock, and two columns for each metric seen so far. Only when a flag
    is up, for a request or a metric's first appearance, do the ranks send anything more.
    """

    def __init__(self, world: World) -> None:
        self.seconds = 0.0
        """The main rank's clock at the last exchange."""
        self.logged = MetricBuffer()
        self._world = world
        self._epoch = time.monotonic()
        self._outbox: list[Request] = []
        self._agreed: list[Request] = []
        self._keys: dict[str, MetricKey] = {}
        self._tallies: dict[str, Tally] = {}

    def set_clock(self, seconds: float) -> None:
        self.seconds, self._epoch = seconds, time.monotonic() - seconds

    def ask(self, request: Request) -> None:
        self._outbox.append(request)

    def exchange(self) -> None:
        """A collective."""
        logged = self.logged.drain()
        new_keys = [key for key in logged if self._keys.get(key.name) != key]
        if self._world.ranks.world_size == 1:
            self._agree_alone(logged, new_keys)
            return
        rows = self._world.gather_rows(self._row(logged, bool(self._outbox or new_keys)))
        if rows[:, _HAS_NEWS].any():
            outbox, self._outbox = self._outbox, []
            for requests, keys in self._world.gather_objects((outbox, new_keys)):
                self._agreed += requests
                self._learn(keys)
            if rows.shape[1] < _FIRST_METRIC + 2 * len(self._keys):
                rows = self._world.gather_rows(self._row(logged, False))
        self.seconds = float(rows[0, _CLOCK])
        totals, weights = rows[:, _FIRST_METRIC::2], rows[:, _FIRST_METRIC + 1 :: 2]
        keys = list(self._keys.values())
        for column in np.flatnonzero(weights.any(axis=0)).tolist():
            name, reduce = keys[column]
            tally = self._tallies.setdefault(name, Tally(reduce))
            tally.add_tallies(totals[:, column], weights[:, column])

    def take(self, kind: type[R], where: Callable[[R], bool] = bool) -> list[R]:
        """The agreed requests of a kind, the same on every rank. Each is handed out once."""
        taken: list[R] = [each for each in self._agreed if isinstance(each, kind) and where(each)]
        if taken:
            handed_out = set(taken)
            self._agreed = [each for each in self._agreed if each not in handed_out]
        return taken

    def holds(self, kind: type[Request]) -> bool:
        return any(isinstance(each, kind) for each in self._agreed)

    def take_metrics(self, prefix: str = "") -> dict[str, float]:
        names = [name for name in self._tallies if name.startswith(prefix)]
        return {name: self._tallies.pop(name).value for name in names}

    def _agree_alone(self, logged: dict[MetricKey, Tally], new_keys: list[MetricKey]) -> None:
        self._agreed, self._outbox = self._agreed + self._outbox, []
        self._learn(new_keys)
        self.seconds = time.monotonic() - self._epoch
        if not logged:
            return
        for key in self._keys.values():
            if (tally := logged.get(key)) and tally.weight:
                self._tallies.setdefault(key.name, Tally(key.reduce)).join(
                    tally.total, tally.weight
                )

    def _row(self, logged: dict[MetricKey, Tally], has_news: bool) -> list[float]:
        row = [float(has_news), time.monotonic() - self._epoch]
        for key in self._keys.values():
            tally = logged.get(key)
            row += (tally.total, tally.weight) if tally else (0.0, 0.0)
        return row

    def _learn(self, keys: list[MetricKey]) -> None:
        for key in keys:
            if (known := self._keys.setdefault(key.name, key)) != key:
                raise InputError(
                    f"the metric {key.name!r} is logged with reduce={known.reduce!r} and with "
                    f"reduce={key.reduce!r}. Use one of them, or two names."
                )
