"""The event bus, which calls one rank's hooks and names the hook in any error."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar

from megatron_bridge.core.events import Event, PhaseEnd, PhaseStart
from megatron_bridge.core.hook import Hook, handlers
from megatron_bridge.core.progress import Progress
from megatron_bridge.core.run import Activity, Run
from megatron_bridge.errors import InputError, RecipeError

T = TypeVar("T")
_Subscribers = tuple[tuple[str, Callable[[Any], None]], ...]


class HookError(RuntimeError):
    """A hook raised an exception, which is chained. The message names the hook, event and rank."""


class Bus:
    def __init__(self, run: Run, hooks: Mapping[str, Hook]) -> None:
        self.activity = Activity()
        self._run = run
        self._handlers = {name: handlers(hook) for name, hook in hooks.items()}
        self._intervals = {name: hook.every for name, hook in hooks.items() if hook.every}
        # One subscriber table per set of paused hooks, so that `every` adds no cost per event.
        self._tables: dict[frozenset[str], dict[type[Event], _Subscribers]] = {}
        self.unpause_all()

    def pause_hooks_not_due(self, before: Progress, after: Progress) -> None:
        """Pause per-step events for the hooks whose `every` is not due in this step."""
        not_due = frozenset(
            name
            for name, every in self._intervals.items()
            if after.intervals(every) == before.intervals(every)
        )
        self._pause(not_due)

    @property
    def paused(self) -> frozenset[str]:
        return self._paused

    def unpause_all(self) -> None:
        """Undo `pause_hooks_not_due`, so that all hooks receive per-step events."""
        self._pause(frozenset())

    def wrap_handlers(self, context: Callable[[str], AbstractContextManager[Any]]) -> None:
        """Run every other hook's handlers inside `context(hook name)`. It is free while unused."""

        def wrapped(name: str, method: Callable[[Any], None], event: Event) -> None:
            with context(name):
                method(event)

        for name, methods in self._handlers.items():
            if name != self.activity.hook:
                methods |= {key: partial(wrapped, name, each) for key, each in methods.items()}
        self._tables.clear()
        self._pause(self._paused)

    def subscribers(self, kind: type[Event]) -> _Subscribers:
        """The hooks that would receive this event now, in order, each with its method."""
        try:
            return self._table[kind]
        except KeyError:
            found = [
                (name, methods[kind.handler])
                for name, methods in self._handlers.items()
                if kind.handler in methods and not (kind.per_step and name in self._paused)
            ]
            self._table[kind] = tuple(reversed(found) if kind.closing else found)
            return self._table[kind]

    def emit(self, kind: type[Event], /, **fields: Any) -> None:
        if subscribers := self.subscribers(kind):
            self._deliver(kind(run=self._run, **fields), subscribers)

    def emit_to(self, names: Collection[str], kind: type[Event], /, **fields: Any) -> None:
        if subscribers := tuple(each for each in self.subscribers(kind) if each[0] in names):
            self._deliver(kind(run=self._run, **fields), subscribers)

    def emit_despite_errors(self, kind: type[Event], /, **fields: Any) -> list[Exception]:
        """For the last events: one hook's error must not keep the others from cleaning up."""
        errors: list[Exception] = []
        for name, _ in self.subscribers(kind):
            try:
                self.emit_to((name,), kind, **fields)
            except (HookError, InputError) as error:
                errors.append(error)
        return errors

    def call(self, name: str, method: Callable[..., T], *arguments: Any) -> T:
        """Call a hook's method that is not a handler. Errors name the hook, as for an event."""
        activity = self.activity
        outer = activity.hook, activity.event
        activity.hook, activity.event = name, method.__name__
        try:
            return method(*arguments)
        except Exception as error:
            raise self._error_naming_hook(error, method.__name__) from error
        finally:
            activity.hook, activity.event = outer

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        outer = self.activity.phase
        self.activity.phase = name
        self.emit(PhaseStart, name=name)
        yield
        self.emit(PhaseEnd, name=name)
        self.activity.phase = outer

    def _pause(self, names: frozenset[str]) -> None:
        self._paused = names
        self._table = self._tables.setdefault(names, {})

    def _deliver(self, event: Event, subscribers: _Subscribers) -> None:
        activity = self.activity
        outer = activity.hook, activity.event
        activity.event = type(event).__name__
        try:
            for name, method in subscribers:
                activity.hook = name
                method(event)
        except HookError:
            raise  # from an event that this hook emitted: the inner hook is the one to name
        except (Exception, SystemExit) as error:
            raise self._error_naming_hook(error, event.handler) from error
        finally:
            activity.hook, activity.event = outer

    def _error_naming_hook(self, error: BaseException, method: str) -> Exception:
        hook = f"hook {self.activity.hook!r}"
        ranks = self._run.ranks
        if isinstance(error, InputError):
            rank = f" on rank {ranks.rank}" if ranks.world_size > 1 else ""
            return RecipeError(f"{hook}, in {method}{rank}: {error}")
        what = f"{type(error).__name__}: {error}"
        if isinstance(error, SystemExit):
            what += ". To end a run, call run.request_stop."
        return HookError(f"{hook} failed in {method} on rank {ranks.rank}: {what}")
