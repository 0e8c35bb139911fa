"""The hook that writes `metrics.jsonl` and `texts.jsonl`."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from megatron_bridge.config.secrets import masked
from megatron_bridge.core import events
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.run import Run
from megatron_bridge.storage.json_files import parse_json
from megatron_bridge.storage.links import open_to_append

_TEXTS = "texts.jsonl"


class MetricsFile(Hook):
    """Write each step's metrics as a line of `metrics.jsonl`, with no step repeated by a resume.

    When a resume or a rollback repeats steps, their old lines move to `metrics.discarded.jsonl`.
    Logged texts go to `texts.jsonl` in the same way.
    """

    _file: BinaryIO | None = None

    def line(self, metrics: Mapping[str, float | None]) -> str:
        """A step's line. JSON has no NaN or infinity, so those become null."""
        return json.dumps({k: v if math.isfinite(v or 0) else None for k, v in metrics.items()})

    def on_train_start(self, event: events.TrainStart) -> None:
        run = event.run
        if run.ranks.is_main:
            self._file = open_to_append(run.directory / "metrics.jsonl")
            _discard_all(run, self._file, run.progress.step if run.checkpoints else -1)

    def on_checkpoint_loaded(self, event: events.CheckpointLoaded) -> None:
        if self._file is not None:  # a rollback
            _discard_all(event.run, self._file, event.step)

    def on_metrics_ready(self, event: events.MetricsReady) -> None:
        if self._file is None:
            return
        metrics: dict[str, float | None] = dict(event.metrics)
        if "loss" not in metrics:  # an evaluation on resuming is merged into its step's line
            start, earlier = _find(self._file, after=event.step - 1)
            self._file.truncate(start)
            metrics = earlier | metrics
        self._file.write(f"{self.line(metrics)}\n".encode())
        self._file.flush()
        if event.texts:
            _write_texts(event)

    def on_train_end(self, event: events.TrainEnd) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None


def _write_texts(event: events.MetricsReady) -> None:
    texts = {name: masked(text) for name, text in event.texts.items()}
    with open_to_append(event.run.directory / _TEXTS) as file:
        if "loss" not in event.metrics:
            start, earlier = _find(file, after=event.step - 1)
            file.truncate(start)
            texts = known | texts if isinstance(known := earlier.get("texts"), dict) else texts
        file.write(f"{json.dumps({'step': event.step, 'texts': texts})}\n".encode())


def _discard_all(run: Run, metrics: BinaryIO, after: int) -> None:
    _discard(metrics, after)
    if (run.directory / _TEXTS).exists():
        with open_to_append(run.directory / _TEXTS) as texts:
            _discard(texts, after)


def _discard(file: BinaryIO, after: int) -> None:
    start, _ = _find(file, after)
    if start < file.seek(0, os.SEEK_END):
        with open_to_append(Path(file.name).with_suffix(".discarded.jsonl")) as discarded:
            file.seek(start)
            discarded.writelines(line.removesuffix(b"\n") + b"\n" for line in file)
        file.truncate(start)


def _find(file: BinaryIO, after: int) -> tuple[int, dict[str, Any]]:
    """The offset and content of the first line after step `after`, or of a truncated last line."""
    start = file.seek(0)
    for line in file:
        if not line.endswith(b"\n"):
            break
        try:
            metrics = parse_json(line)
            if metrics["step"] > after:
                return start, metrics
        except (ValueError, LookupError, TypeError):
            pass  # keep a line that somebody has edited
        start += len(line)
    return start, {}
