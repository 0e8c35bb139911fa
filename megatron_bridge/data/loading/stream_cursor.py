"""A run's resumable position in a stream. Each reader runs on one rank and broadcasts its samples.

The readers' samples are interleaved round-robin, and a reader that has finished its shards is
skipped until the epoch ends. So the order depends on neither the ranks nor the length of a round.
"""

import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from pydantic import TypeAdapter

from megatron_bridge.data.order import Ids
from megatron_bridge.data.records.notes import Notes, dropped_rows, note_line
from megatron_bridge.data.sampling.samples import Sample
from megatron_bridge.data.sampling.streams import UNTRAINED, ReaderPosition, Stream, StreamReader
from megatron_bridge.data.workers import BackgroundThread
from megatron_bridge.errors import InputError

T = TypeVar("T")

_STEPS_PER_ROUND = 8
_MIN_TURNS = 4
_MAX_TOKENS = 1 << 22
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Peers:
    """The ranks that share the reading. By default there are no others."""

    rank: int = 0
    world_size: int = 1
    broadcast: Callable[[Any, int], Any] = lambda value, rank: value


@dataclass(frozen=True)
class _State:
    """Where a round of reading starts. Checkpoints store these fields by name."""

    given: int
    epoch: int
    readers: tuple[ReaderPosition, ...]


def _stored(state: _State) -> Any:
    """A reader is four numbers, unless it leaves documents out."""
    readers = [list(place if place.left_out else place[:4]) for place in state.readers]
    return {"given": state.given, "epoch": state.epoch, "readers": readers}


_Readings = dict[int, tuple[list[Sample], ReaderPosition, Notes]]
_Reading = _Readings | InputError


class _StreamNotes:
    """Warns of each kind when it first shows, and gives the counts when the first pass ends."""

    def __init__(self, name: str, is_main: bool) -> None:
        self._name = name
        self._is_counting = is_main
        self._notes = Notes()
        self._said: dict[str, int] = {}

    def add(self, found: Iterable[Notes], ends_epoch: bool) -> None:
        if not self._is_counting:
            return
        self._is_counting = not ends_epoch
        self._notes.update(itertools.chain(*found))
        for text, count, where in self._notes:
            if text not in self._said or (ends_epoch and count > self._said[text]):
                self._said[text] = count
                dropped = f"{dropped_rows(count, f'the stream {self._name}')}, so far."
                _log.warning("%s", dropped if text == UNTRAINED else note_line(text, count, where))


class StreamCursor:
    def __init__(
        self, name: str, stream: Stream, seed: int, peers: Peers, background: BackgroundThread
    ) -> None:
        self._name = name
        self._peers = peers
        self._notes = _StreamNotes(name, is_main=peers.rank == 0)
        self._background = background
        count, ranks = stream.readers, peers.world_size
        self._owners = [(index * ranks // count + seed) % ranks for index in range(count)]
        self._readers = {
            index: StreamReader(stream, seed, index)
            for index, owner in enumerate(self._owners)
            if owner == peers.rank
        }
        self._max_samples = _MAX_TOKENS // stream.rules.seq_length
        self._beginning = _State(0, 0, (ReaderPosition(),) * count)
        self.load_state(None)

    @property
    def epoch(self) -> int:
        return self._state.epoch

    def state(self) -> Any:
        return _stored(self._state)

    def load_state(self, state: Any) -> None:
        """Continue from a saved state, or from the beginning if it is None."""
        self._state = TypeAdapter(_State).validate_python(state) if state else self._beginning
        self._next = self._state
        self._round: list[Sample] = []
        self._ahead: tuple[int, Future[_Reading]] | None = None

    def take(self, turns: Ids) -> list[Sample]:
        """The samples with these ascending numbers. A collective whenever a round is used up."""
        wanted = max(len(turns), min(len(turns) * _STEPS_PER_ROUND, self._max_samples))
        length = max(_MIN_TURNS, -(-wanted // len(self._owners)))
        samples = []
        for turn in turns.tolist():
            if turn < self._state.given:
                self.load_state(None)
            while turn >= self._next.given:
                self._next_round(length)
            samples.append(self._round[turn - self._state.given])
        return samples

    def state_for_another_cut(self, turn: int) -> Any:
        """The state before sample `turn`, for a cursor that cuts other samples. A collective.

        This cursor is of no further use.
        """
        state = self._state
        while missing := turn - state.given:
            length = max(1, min(missing, self._max_samples) // len(self._owners))
            lists, places, notes = zip(*self._gather(self._read(state, length)), strict=True)
            if sum(map(len, lists)) > missing:  # the turn is among one sample of each reader
                stop = [index for index, samples in enumerate(lists) if samples][missing]
                state = _State(turn, state.epoch, places[:stop] + state.readers[stop:])
            else:
                state = self._after(state, length, lists, places, notes)
        mine = {
            index: reader.without_read_documents(state.epoch, state.readers[index])
            for index, reader in self._readers.items()
        }
        return _stored(replace(state, readers=tuple(self._gather(mine))))

    def _next_round(self, next_length: int) -> None:
        state = self._next
        length, mine = self._ahead or self._begin_reading(state, next_length)
        lists, places, notes = zip(*self._gather(mine.result()), strict=True)
        self._notes.add(notes, ends_epoch=max(map(len, lists)) < length)
        self._next = self._after(state, length, lists, places, notes)
        self._state = state
        self._round = [each for turn in itertools.zip_longest(*lists) for each in turn if each]
        self._ahead = self._begin_reading(self._next, next_length)

    def _gather(self, own: dict[int, T] | InputError) -> list[T]:
        """What each reader gave, from the rank that runs it."""
        found: dict[int, T] = {}
        for owner in sorted(set(self._owners)):
            theirs = self._peers.broadcast(own if owner == self._peers.rank else None, owner)
            if isinstance(theirs, InputError):
                raise theirs
            found |= theirs
        return [found[index] for index in sorted(found)]

    def _after(
        self,
        state: _State,
        length: int,
        lists: Sequence[list[Sample]],
        places: tuple[ReaderPosition, ...],
        notes: Sequence[Notes],
    ) -> _State:
        """The state after a round in which each reader was asked for `length` samples."""
        if not any(lists) and state.readers == self._beginning.readers:
            if any(text == UNTRAINED for text, _, _ in itertools.chain(*notes)):
                raise InputError(
                    f"the stream {self._name} has nothing to train on. Give records with an answer "
                    "that is to be trained, or raise model.seq_length if it cuts them off."
                )
            raise InputError(f"the stream {self._name} holds no text. Give one with text in it.")
        given = state.given + sum(map(len, lists))
        if max(map(len, lists)) < length:
            return _State(given, state.epoch + 1, self._beginning.readers)
        return _State(given, state.epoch, places)

    def _begin_reading(self, state: _State, length: int) -> tuple[int, Future[_Reading]]:
        return length, self._background.submit(self._read, state, length)

    def _read(self, state: _State, length: int) -> _Reading:
        try:
            return {
                index: (
                    *reader.read(state.epoch, state.readers[index], length),
                    reader.take_notes(),
                )
                for index, reader in self._readers.items()
            }
        except InputError as error:
            return InputError(str(error))  # for every rank to raise
