"""A tiny recipe, and ways to run it on real ranks and watch."""

import dataclasses
import functools
import json
import random
import shutil
import string
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from forks import run_forked, start_fork_server

from megatron_bridge import Hook, Recipe, Trainer, testing
from megatron_bridge.data.loading.collator import Collator
from megatron_bridge.data.loading.feed import read_rows
from megatron_bridge.data.sampling.sampler import Draw
from megatron_bridge.data.sources.corpus import open_corpus
from megatron_bridge.launch.local import run_local
from megatron_bridge.testing import Interrupt

TINY = """
run_dir: run
device: cpu
model:
  family: llama
  num_layers: 4
  hidden_size: 32
  ffn_hidden_size: 48
  num_attention_heads: 4
  num_query_groups: 2
  seq_length: 16
data: {train: train.txt}
train: {train_iters: 4, global_batch_size: 8, micro_batch_size: 2}
optimizer: {lr: 3e-3}
parallel: {distributed_timeout_minutes: 2}
hooks: {console: false}
"""

END = 256
CLOCKS = ("tokens_per_second", "data_wait_seconds")

DP2 = (2, {})
TP2 = (2, {"parallel.tp": 2})
PP2 = (2, {"parallel.pp": 2})
PP2_VPP2 = (2, {"parallel.pp": 2, "parallel.vpp": 2})
PP2_DP2 = (4, {"parallel.pp": 2})
ONE_RANK = (1, {})

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")


def prose(characters):
    """Real English, in ASCII, so that a character is a token."""
    from pydoc_data.topics import topics

    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    return text.encode("ascii", "ignore").decode()[:characters]


def documents(count, seed=0):
    """Texts of 1 to 40 letters, most of them short."""
    draw = random.Random(seed)
    lengths = [1 + int(40 * draw.random() ** 3) for _ in range(count)]
    return ["".join(draw.choices(string.ascii_letters, k=length)) for length in lengths]


def json_lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def samples_of(workspace, source, *overrides, of="train", datasets=None, **data):
    """Every sample of a split's first source, as the fields of a batch's row."""
    recipe = workspace.recipe({"data": {"train": source, **data}}, *overrides)
    parts = open_corpus(recipe, datasets).splits[of]
    draw = Draw.of_ids(np.arange(parts[0].size), [parts[0].size])
    collator = Collator(1, recipe.model.seq_length, recipe.data.packing, torch.device("cpu"))
    batches = collator.collate(draw, read_rows(parts, draw))
    return [{name: values[0].tolist() for name, values in each.items()} for each in batches]


@dataclasses.dataclass
class Workspace:
    """A folder with a recipe and its text. Each `recipe()` gets a run folder of its own."""

    folder: Path
    runs: int = 0

    def __post_init__(self):
        self._references = {}
        self.file = self.write("recipe.yaml", TINY)
        self.write("train.txt", prose(20_000))

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    def text_of(self, samples, name="samples.txt"):
        """A file of exactly that many samples: the end-of-document token is the last label."""
        return self.write(name, prose(samples * 16))

    def recipe(self, *overrides):
        self.runs += 1
        merged = {"run_dir": self.folder / f"run{self.runs}"}
        for each in overrides:
            merged |= each
        return Recipe.load(self.file, merged)

    def fit(self, *overrides, layout=ONE_RANK, hooks=()):
        """Each rank's outcome."""
        nproc, parallel = layout
        return fit(self.recipe(parallel, *overrides), hooks, nproc)

    def reference(self, *overrides, layout=ONE_RANK):
        """Rank 0's outcome of a run that is trained once in this workspace. Only read it."""
        key = repr((overrides, layout))
        if key not in self._references:
            self._references[key] = self.fit(*overrides, layout=layout)[0]
        return self._references[key]


class Outcome(testing.Outcome):
    def checkpoint(self, step=None):
        return self.result.directory / f"checkpoints/step_{step or self.result.step:08d}"

    @property
    def history(self):
        """The metrics, less those that depend on the clock."""
        return [{k: v for k, v in line.items() if k not in CLOCKS} for line in self.metrics]

    @property
    def seen(self):
        """What the last hook, a `Probe`, kept."""
        return self.hooks[-1].seen


def fit(recipe, hooks=(), nproc=1):
    if nproc > 1:
        start_fork_server()
    outcomes = testing.fit_on_ranks(recipe, hooks, nproc=nproc, timeout=200)
    return [Outcome(result=each.result, hooks=each.hooks) for each in outcomes]


def on_ranks(work, nproc, timeout=200):
    start_fork_server()
    return run_local(work, nproc, timeout=timeout)


def in_one_launch(jobs, nproc, timeout=200):
    """Trains each of `{name: (recipe, hooks)}` in turn. Returns each rank's outcomes, by name.

    The jobs share the cost of starting ranks, and the kernels that those ranks have compiled.
    """
    if nproc == 1:
        return [_fit_each(jobs, None)]
    return on_ranks(functools.partial(_fit_each, jobs), nproc, timeout)


def _fit_each(jobs, placement):
    return {
        name: Outcome(result=Trainer(recipe, hooks, placement=placement).fit(), hooks=hooks)
        for name, (recipe, hooks) in jobs.items()
    }


def read_metrics(directory):
    return [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]


def read_status(directory):
    return json.loads((directory / "status.json").read_text())


def command(*arguments, cwd=None, python=(), **options):
    """In a new interpreter if `python` or `options` ask something of it, and otherwise a fork."""
    if not (python or options):
        return run_forked("megatron_bridge", list(map(str, arguments)), cwd)
    return subprocess.run(
        [sys.executable, *python, "-m", "megatron_bridge", *map(str, arguments)],
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=200,
        **options,
    )


class Probe(Hook):
    """A hook whose notes come back from the ranks."""

    _seen: list = []  # noqa: RUF012

    @property
    def seen(self):
        return self._seen


def assert_same_metrics(outcome, expected):
    """Every figure of every step, as closely as promised for another layout."""
    for line, wanted in zip(outcome.history, expected.history, strict=True):
        assert line | {"num_zeros": 0} == pytest.approx(wanted | {"num_zeros": 0}, rel=1e-4)
    assert_same_zeros(outcome, expected)


def assert_same_zeros(outcome, expected):
    """But for one element in the whole run, which may cancel to zero in only one order of sums.

    A fault in the counting would show in every step.
    """
    counts = zip(outcome.column("num_zeros"), expected.column("num_zeros"), strict=True)
    assert sum(abs(count - wanted) for count, wanted in counts) <= 1


def assert_resumes_exactly(workspace, changes, layout):
    """Three steps and three more, against six. Returns the unbroken run."""
    changes = changes | {"train.train_iters": 6}
    unbroken = workspace.fit(changes, layout=layout)[0]
    stopped = workspace.fit(changes, layout=layout, hooks=[Interrupt(at=3)])[0]
    resumed = workspace.fit(changes, {"run_dir": stopped.result.directory}, layout=layout)[0]
    assert resumed.history == unbroken.history
    assert same_weights(read_tensors(resumed.checkpoint()), read_tensors(unbroken.checkpoint()))
    return unbroken


def read_tensors(checkpoint, prefix=""):
    """A checkpoint's whole tensors, read as docs/reference/checkpoint-format.md says to."""
    tensors = {}
    for key, stored in json.loads((checkpoint / "index.json").read_text()).items():
        if key.startswith(prefix):
            dtype = getattr(torch, stored["dtype"])
            whole = tensors[key.removeprefix(prefix)] = torch.empty(stored["shape"], dtype=dtype)
            for chunk in stored["chunks"]:
                content = (checkpoint / chunk["file"]).read_bytes()[chunk["start"] :][
                    : chunk["length"]
                ]
                box = tuple(
                    slice(o, o + n) for o, n in zip(chunk["offset"], chunk["shape"], strict=True)
                )
                whole[box] = torch.frombuffer(bytearray(content), dtype=dtype).view(chunk["shape"])
    return tensors


def saved_steps(directory):
    """Each folder under checkpoints/, as its step and any suffix."""
    names = sorted(path.name for path in (directory / "checkpoints").iterdir())
    return " ".join(name.removeprefix("step_").lstrip("0") for name in names)


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def adam_states(run):
    """AdamW's state for each of this rank's slices, by parameter."""
    (adam,) = run.engine.optimizer.updates.updaters
    return {name: each["state"] for name, each in adam.instance.states().items() if each}


def local_weights(run):
    """This rank's blocks of every parameter, for `whole_weights` to put together."""
    return [
        (shard.name, shard.shape, offset, view.float().cpu().numpy().copy())
        for shard in run.engine.model.shards
        for offset, view in shard.views(shard.parameter.detach())
    ]


def whole_weights(ranks_blocks):
    """Fails if two ranks hold different copies of a value, or if none holds it."""
    weights = {}
    for name, shape, offset, values in (block for blocks in ranks_blocks for block in blocks):
        whole = weights.setdefault(name, torch.full(shape, torch.nan))
        box = whole[tuple(slice(o, o + n) for o, n in zip(offset, values.shape, strict=True))]
        assert box.isnan().all() or torch.equal(box, torch.from_numpy(values)), name
        box.copy_(torch.from_numpy(values))
    assert not any(whole.isnan().any() for whole in weights.values())
    return weights


class Weights(Probe):
    """Keeps the weights at the start and after every step."""

    def on_train_start(self, event):
        self._seen.append(local_weights(event.run))

    on_step_end = on_train_start


def weights_at(step, outcomes):
    probes = [next(h for h in outcome.hooks if isinstance(h, Weights)) for outcome in outcomes]
    return whole_weights([probe.seen[step] for probe in probes])


def same_weights(left, right):
    return left.keys() == right.keys() and all(torch.equal(left[k], right[k]) for k in left)
