"""Shows how far the tokenising of a source has come: a bar on a terminal, and lines elsewhere."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import BinaryIO

import rich.console
import rich.progress

from megatron_bridge.data.formats.base import Record, Shard
from megatron_bridge.data.stores.prepared import Block
from megatron_bridge.storage.text import watching_files

_SECONDS_BETWEEN_LINES = 30.0
_log = logging.getLogger(__name__)


class ProgressBar:
    """Silent until there is work to do. It has no thread, so it is safe to fork beside."""

    def __init__(self, name: str, size: int) -> None:
        self._name, self._size = name, size
        self._done = self._tokens = 0
        self._file: BinaryIO | None = None
        self._bar: rich.progress.Progress | None = None
        self._last_line: float | None = None

    def records(self, shards: Iterable[Shard]) -> Iterator[Record]:
        for shard in shards:
            records = shard.records()
            with watching_files(self._watch):
                first = next(records, None)
            if first is not None:
                yield first
                yield from records
            self._done, self._file = self._done + shard.size, None

    def counting(self, blocks: Iterable[Block]) -> Iterator[Block]:
        self._show()
        for block in blocks:
            self._tokens += block.length
            self._show()
            yield block

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()

    def _watch(self, file: BinaryIO) -> None:
        self._file = file

    def _show(self) -> None:
        done, now, tokens = self._done, time.monotonic(), f"{self._tokens:,} tokens"
        with suppress(ValueError):  # it has been closed
            done += self._file.tell() if self._file else 0
        if self._last_line is None:
            self._last_line = now
            _log.info("Tokenising %s", self._name)
            if sys.stderr.isatty():
                self._start()
        if self._bar is not None:
            self._bar.update(
                self._bar.task_ids[0], completed=done, description=tokens, refresh=True
            )
        elif now - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = now
            _log.info("  %s%s", tokens, f", {done / self._size:.0%}" if self._size else "")

    def _start(self) -> None:
        console = rich.console.Console(stderr=True)
        self._bar = rich.progress.Progress(console=console, auto_refresh=False, transient=True)
        self._bar.add_task("", total=self._size or None)
        self._bar.start()
        console.show_cursor()  # a process that is killed could not give it back
