"""The hook that prints a run's summary and progress."""

import logging
import math
import sys
import textwrap
import time
from collections.abc import Mapping
from datetime import timedelta

import rich.console
import rich.progress
from pydantic import PrivateAttr

from megatron_bridge.config.recipe import tokens_per_sample
from megatron_bridge.config.secret_references import literal_secret_warnings
from megatron_bridge.config.secrets import masked
from megatron_bridge.config.sections.transformers_model import AS_A_MODULE, TransformersModelConfig
from megatron_bridge.core import events
from megatron_bridge.core.hook import Hook
from megatron_bridge.core.run import Run
from megatron_bridge.hooks.metrics.throughput import EtaEstimator
from megatron_bridge.notices import as_indented_text

_LINES_PER_RUN = 20
_LONGEST_SILENCE_SECONDS = 30.0

_log = logging.getLogger(__name__)


class Console(Hook):
    """Print a summary at the start, then a progress bar on a terminal or log lines elsewhere."""

    live: bool | None = None
    """Whether to draw a progress bar. By default, only if the output is a terminal."""

    _bar: rich.progress.Progress | None = None
    _eta: EtaEstimator = PrivateAttr(default_factory=EtaEstimator)
    _last_line: float = -math.inf

    def summary(self, run: Run) -> list[str]:
        """The lines to print at the start."""
        model, ranks, progress = run.recipe.model, run.ranks, run.progress
        parameters = sum(math.prod(shape) for shape in run.parameter_shapes.values())
        trained = sum(math.prod(run.parameter_shapes[name]) for name in run.trained_names)
        size = f"{_short(parameters)} parameters"
        if trained < parameters:
            size += f" ({_short(trained)} trained, {100 * trained / parameters:.3g}%)"
        sizes = " -> ".join(map(str, run.recipe.train.batch_sizes.values()))
        splits = ", ".join(f"{_count(size)} {split}" for split, size in run.split_sizes.items())
        sources = [f"{source.name} ({_count(source.size)})" for source in run.sources()]
        if model.is_built_in:  # another model may lack these two keys
            size += f", {model.num_layers} layers, hidden size {model.hidden_size}"
        elif isinstance(model, TransformersModelConfig):
            size += f", {AS_A_MODULE}"
        data = f"{splits} samples"
        plan = f"{progress.total_steps:,} steps of {sizes} samples"
        if model.reads_tokens:
            data += f" of {'2 x ' if run.recipe.data.pairs else ''}{model.seq_length} tokens"
            left = (progress.total_samples - progress.samples) * tokens_per_sample(run.recipe)
            plan += f", {_short(progress.tokens + left)} tokens"
        if progress.epoch_size:
            plan += f", {progress.total_samples / progress.epoch_size:.3g} epochs"
        layout = f"dp {ranks.dp_size}, tp {ranks.tp_size}, pp {ranks.pp_size}, vpp {ranks.vpp_size}"
        if ranks.cp_size > 1:
            layout += f", cp {ranks.cp_size}"
        if ranks.ep_size > 1:
            layout += f", ep {ranks.ep_size}"
        rows = {
            "run": str(run.directory),
            "model": f"{model.pretrained or model.family}, {size}",
            "data": data,
            "blend": textwrap.shorten(", ".join(sources), 300) if len(sources) > 1 else None,
            "plan": plan,
            "ranks": f"{ranks.world_size} on {run.device.type} ({layout})",
            "kernels": _by_kernel(run.kernels) if run.kernels else None,
            "hooks": ", ".join(run.hooks),
        }
        return [f"{label:<7} {text}" for label, text in rows.items() if text is not None]

    def describe_step(self, run: Run, metrics: Mapping[str, float]) -> str:
        """Format a training step's metrics as one line."""
        parts = [
            f"loss {metrics['loss']:.4f}",
            f"lr {metrics['lr']:.2e}",
            f"{_short(metrics['tokens_per_second'])} tokens/s",
            f"{timedelta(seconds=round(min(self.seconds_left(run, metrics), 1e13)))} left",
        ]
        return "  ".join(parts)

    def seconds_left(self, run: Run, metrics: Mapping[str, float]) -> float:
        """The estimated time until the run finishes (ETA), in seconds."""
        return self._eta.seconds_left(run, metrics)

    def write(self, run: Run, line: str) -> None:
        """Print a line on the main rank, above any progress bar."""
        line = masked(line)
        if self._bar is not None:
            self._bar.console.print(
                line, markup=False, highlight=False, emoji=False, soft_wrap=True
            )
        elif run.ranks.is_main:
            print(line, flush=True)

    def on_train_start(self, event: events.TrainStart) -> None:
        run = event.run
        self._eta = EtaEstimator()
        self._last_line = -math.inf
        self.write(run, "\n".join(self.summary(run)))
        if run.ranks.is_main:
            for warning in literal_secret_warnings(run.recipe.to_dict()):
                _log.warning("%s", warning)
        if run.ranks.is_main and (sys.stdout.isatty() if self.live is None else self.live):
            self._bar = rich.progress.Progress(
                rich.progress.TextColumn("step"),
                rich.progress.MofNCompleteColumn(),
                rich.progress.BarColumn(bar_width=None),
                rich.progress.TextColumn("{task.description}", markup=False),
                console=rich.console.Console(force_terminal=True),
                refresh_per_second=4,
            )
            self._bar.add_task("", total=run.progress.total_steps, completed=run.progress.step)
            self._bar.start()
            self._bar.console.show_cursor()  # a killed rank could not restore a hidden cursor

    def on_update_skipped(self, event: events.UpdateSkipped) -> None:
        self.write(event.run, f"{_step(event.run)}  update skipped: {event.reason}")

    def on_metrics_ready(self, event: events.MetricsReady) -> None:
        run, metrics = event.run, event.metrics
        if not run.ranks.is_main:
            return
        results = {k: v for k, v in metrics.items() if k.startswith(("val/", "test/"))}
        if "loss" in metrics:
            if self._bar is not None:
                description = self.describe_step(run, metrics)
                self._bar.update(
                    self._bar.task_ids[0], completed=event.step, description=description
                )
            if self._line_is_due(run):
                self._last_line = time.monotonic()
                self.write(run, f"{_step(run)}  {self.describe_step(run, metrics)}")
        if results:
            shown = "  ".join(f"{name} {value:.5g}" for name, value in results.items())
            self.write(run, f"{_step(run)}  {shown}")
        for name, text in event.texts.items():
            self.write(run, _printable(as_indented_text(f"{_step(run)}  {name}", masked(text))))

    def on_checkpoint_loaded(self, event: events.CheckpointLoaded) -> None:
        self._eta = EtaEstimator()

    def on_checkpoint_saved(self, event: events.CheckpointSaved) -> None:
        self.write(event.run, f"saved {event.path.parent.name}/{event.path.name}")

    def on_train_end(self, event: events.TrainEnd) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None
        if event.state != "failed":  # the error is printed instead
            ending = f"{event.state.capitalize()} at step {event.run.progress.step}"
            self.write(
                event.run, ending if event.state == "finished" else f"{ending}: {event.reason}"
            )

    def _line_is_due(self, run: Run) -> bool:
        step, total = run.progress.step, run.progress.total_steps
        if self.every is not None or self._last_line == -math.inf or step == total:
            return True
        is_milestone = step % max(1, total // _LINES_PER_RUN) == 0
        is_overdue = time.monotonic() - self._last_line > _LONGEST_SILENCE_SECONDS
        return is_milestone or (is_overdue and self._bar is None)


def _step(run: Run) -> str:
    total = str(run.progress.total_steps)
    return f"step {run.progress.step:>{len(total)}}/{total}"


def _printable(text: str) -> str:
    """A character that the output's encoding lacks must not end the run."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, errors="backslashreplace").decode(encoding)


def _by_kernel(kernels: Mapping[str, str]) -> str:
    parts: dict[str, list[str]] = {}
    for part, kernel in kernels.items():
        parts.setdefault(kernel, []).append(part.replace("_", " "))
    return "; ".join(f"{kernel} {', '.join(names)}" for kernel, names in parts.items())


def _count(samples: int | None) -> str:
    return "streamed" if samples is None else f"{samples:,}"


def _short(count: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if count >= size:
            return f"{count / size:.1f}{suffix}"
    return f"{count:.0f}"
