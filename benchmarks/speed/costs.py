"""What the loop, its events and the default hooks cost, and where a step's time goes."""

import contextlib
import io
import statistics
import tempfile
import time
import timeit
from pathlib import Path

import torch
from workloads import CLIP, WORKLOADS, Workload, llama

from megatron_bridge import Batch, Hook, Trainer, events
from megatron_bridge.core.bus import Bus
from megatron_bridge.engine.model.predictions import predictions_of
from megatron_bridge.engine.pipeline import Passes

WARM_UP = 10


def train(workload, options, steps, hooks, overrides=()):
    """Train with `hooks` and the default hooks."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        overrides = [*overrides, *options.set, f"train.train_iters={steps}"]
        Trainer(workload.recipe(Path(folder), options.device, overrides), hooks=hooks).fit()


class BarePasses(Passes):
    def __init__(self, model):
        self._model = model

    def forward(self, model, batch, place):
        return predictions_of(self._model, model(batch), batch).summed_cross_entropy()[0]


class BareSteps(Hook):
    """Before each of the loop's steps, takes a step on the bare engine with a fixed batch."""

    _bare: list = []  # noqa: RUF012
    _whole: list = []  # noqa: RUF012
    _batches: list = []  # noqa: RUF012
    _resumed: float = 0.0

    def on_train_start(self, event):
        recipe, device = event.run.recipe, event.run.device
        shape = recipe.train.micro_batch_size, recipe.model.seq_length
        tokens, positions = torch.randint(256, shape), torch.arange(shape[1]).expand(shape)
        batch = {"tokens": tokens, "labels": tokens, "position_ids": positions}
        batch = Batch(
            {k: v.to(device) for k, v in (batch | {"loss_mask": torch.ones(shape)}).items()}
        )
        self._batches = [batch] * (recipe.train.global_batch_size // shape[0])

    def on_step_start(self, event):
        started = time.perf_counter()
        engine, batches = event.run.engine, self._batches
        tokens = sum(batch.tokens.numel() for batch in batches)
        engine.pipeline.train(iter(batches), len(batches), BarePasses(engine.model), tokens)
        engine.optimizer.collect_gradients()
        norm = engine.optimizer.squared_gradient_norms().sum().sqrt().item()
        engine.optimizer.update(0, min(1.0, CLIP / norm))
        if event.step > WARM_UP:
            self._whole.append(started - self._resumed)
            self._bare.append(time.perf_counter() - started)
        self._resumed = time.perf_counter()


def loop_overhead(options):
    hook = BareSteps()
    train(Workload(llama(4, 128, 352, 4, 2, 1024), 128, 3, 2), options, 500, [hook])
    bare = statistics.median(hook._bare)
    extras = [a - b for a, b in zip(hook._whole, hook._bare, strict=True)]
    more, mean = statistics.median(extras), statistics.mean(extras)
    standard_error = statistics.stdev(extras) / len(extras) ** 0.5
    print(f"a bare step takes {bare * 1e3:.1f} ms; the loop, its data and the default hooks add")
    print(f"{more * 1e3:.2f} ms: {more / bare:.1%} of it, and {more / 0.05:.1%} of a 50 ms step")
    print(
        f"the mean, which includes rare costs, is {mean * 1e3:.2f} +- {standard_error * 1e3:.2f} ms"
    )


class Idle(Hook):
    def on_weights_updated(self, event):
        pass


def dispatch(options, count=100):
    import lightning
    from lightning.pytorch.trainer.call import _call_callback_hooks
    from with_transformers import quiet_lightning

    def ours(handlers):
        bus = Bus(None, {str(number): Idle() for number in range(handlers)})
        return lambda: bus.emit(events.WeightsUpdated, step=1, lr=0.1)

    def theirs(handlers):
        trainer = quiet_lightning(
            accelerator="cpu", callbacks=[lightning.Callback() for _ in range(handlers)]
        )
        trainer.strategy.connect(lightning.LightningModule())
        return lambda: _call_callback_hooks(trainer, "on_train_batch_start", None, 0)

    print(f"{'microseconds':<14}{'no handler':>12}{'one':>8}{'each more':>11}")
    for name, make in ("ours", ours), ("lightning", theirs):
        none, one, many = (
            min(timeit.repeat(make(n), number=1000, repeat=7)) * 1e3 for n in (0, 1, count + 1)
        )
        print(f"{name:<14}{none:>12.2f}{one:>8.2f}{(many - one) / count:>11.3f}")


class Profile(Hook):
    _profiler: torch.profiler.profile

    def on_step_start(self, event):
        if event.step == 3:
            self._profiler = torch.profiler.profile()
            self._profiler.start()

    def on_step_end(self, event):
        if event.is_last:
            self._profiler.stop()


def profile(options):
    workload = WORKLOADS[options.profiled]
    train(workload.shrunk() if options.tiny else workload, options, 6, [hook := Profile()])
    spent = "self_device_time_total" if options.device == "cuda" else "self_cpu_time_total"
    times = {each.key: getattr(each, spent) for each in hook._profiler.key_averages()}
    for name in sorted(times, key=times.get, reverse=True)[:14]:
        print(f"{times[name] / sum(times.values()):>6.1%} {times[name] / 4e3:>7.1f} ms  {name}")
