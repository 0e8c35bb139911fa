"""The bytes of bookkeeping that a rank handles in a step, a save and a resume. Linux only.

python benchmarks/rank_costs.py [RANKS ...]

The trainer's own code runs on simulated ranks. The model has Llama 3 8B's tensors at 1/16 of their
width, and the limit on a chunk shrinks with them, so a checkpoint has as many chunks as at full
size. Each layer is flattened and cut evenly over all ranks, as under `shard: parameters`.
"""

import math
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import MagicMock, patch

import torch
from simulated_ranks import SimulatedRanks, simulated_ranks

from megatron_bridge.checkpoint import listing, reading, writing
from megatron_bridge.checkpoint.manifest import Manifest, read_manifest, write_manifest
from megatron_bridge.checkpoint.run_folder import RunFolder
from megatron_bridge.engine.distributed.shards import Block
from megatron_bridge.engine.distributed.spans import Span
from megatron_bridge.engine.distributed.world import World
from megatron_bridge.training.agreement.exchange import Agreement
from megatron_bridge.training.state.resume import find_checkpoints, resume
from megatron_bridge.training.state.snapshot import on_all_ranks

STORED_RUN = Path(__file__).parents[1] / "tests/fixtures/format-1/megatron-core-0.16.1"
NARROWING = 16
HIDDEN, QKV, FFN, VOCABULARY = (size // NARROWING for size in (4096, 6144, 14336, 128256))
LAYER = {
    "self_attention.linear_qkv.layer_norm_weight": (HIDDEN,),
    "self_attention.linear_qkv.weight": (QKV, HIDDEN),
    "self_attention.linear_proj.weight": (HIDDEN, HIDDEN),
    "mlp.linear_fc1.layer_norm_weight": (HIDDEN,),
    "mlp.linear_fc1.weight": (2 * FFN, HIDDEN),
    "mlp.linear_fc2.weight": (HIDDEN, FFN),
}
OUTSIDE_LAYERS = {
    "embedding.word_embeddings.weight": (VOCABULARY, HIDDEN),
    "decoder.final_layernorm.weight": (HIDDEN,),
    "output_layer.weight": (VOCABULARY, HIDDEN),
}


class Cost(NamedTuple):
    exchanged: int
    in_files: int
    """Bytes read and written, less the tensors' own."""


Costs = tuple[Cost, Cost]
"""Of the costliest rank other than rank 0, and of rank 0."""


@dataclass
class Job:
    ranks: SimulatedRanks
    run_dir: Path
    layers: int = 32
    metrics: int = 10_000
    checkpoints: int = 100

    def step(self) -> Costs:
        """Every rank logs every metric, a quarter each as a mean, a sum, a maximum and a norm."""
        agreements = {rank: Agreement(self._world(rank)) for rank in self._sample}

        def exchange(rank: int) -> int:
            for number in range(self.metrics):
                reduce = ("mean", "sum", "max", "norm")[number % 4]
                agreements[rank].logged.add(f"layers/{number}/value", 1.0, reduce, 1.0)
            agreements[rank].exchange()
            assert agreements[rank].take_metrics()["layers/1/value"] == self.ranks.size()
            return 0

        self.ranks.run(exchange, self._sample)  # the first step also sends the names
        return self._measure(exchange, self._sample)

    def save(self) -> Costs:
        path = listing.checkpoint_path(self.run_dir, self.checkpoints)
        manifest = _manifest_at(self.checkpoints)

        def write(rank: int) -> int:
            spans = list(self._spans(rank, lambda length: ones[:length]))
            writing.write_checkpoint(path, spans, manifest, self.ranks)
            return sum(span.values.nbytes for span in spans)

        ones = torch.ones(VOCABULARY * HIDDEN)
        with patch.object(writing, "_LARGEST_CHUNK", writing._LARGEST_CHUNK // NARROWING**2):
            return self._measure(write, range(self.ranks.size()))

    def resume(self) -> Costs:
        """After `save`. The older checkpoints have only their manifests, as no more is read."""
        for step in range(1, self.checkpoints):
            (path := listing.checkpoint_path(self.run_dir, step)).mkdir()
            write_manifest(path, _manifest_at(step))
        tensors, read_chunk = threading.local(), reading.read_chunk

        def counting_read(*arguments: Any) -> bytearray:
            before = _file_traffic()
            content = read_chunk(*arguments)
            tensors.size += _file_traffic() - before
            return content

        def load(rank: int) -> int:
            world, spans, tensors.size = self._world(rank), list(self._spans(rank, torch.zeros)), 0

            def restore(path: Path, manifest: Manifest, *_: Any) -> Any:
                return on_all_ranks(
                    world, lambda: reading.StoredTensors(path, manifest).fill(spans)
                )

            at_the_end = MagicMock(is_over=True, checkpoints=[])
            snapshots, engine = MagicMock(restore=restore), MagicMock(world=world)
            found = find_checkpoints(RunFolder(self.run_dir), world)
            resume(found, snapshots, at_the_end, MagicMock(), engine, MagicMock(), MagicMock())
            assert len(at_the_end.checkpoints) == self.checkpoints
            assert all(span.values.all() for span in spans)
            return int(tensors.size)

        with patch.object(reading, "read_chunk", counting_read):
            return self._measure(load, self._sample)

    @property
    def _sample(self) -> list[int]:
        """Rank 0, and a rank in each of the three largest tensors of a layer."""
        return [int(share * self.ranks.size()) for share in (0, 0.13, 0.5, 0.9)]

    def _world(self, rank: int) -> World:
        place = SimpleNamespace(rank=rank, world_size=self.ranks.size(), is_main=rank == 0)
        return World(torch.device("cpu"), place, None, self.ranks, self.ranks)

    def _spans(self, rank: int, values: Callable[[int], torch.Tensor]) -> Iterator[Span]:
        buckets = {f"decoder.layers.{n}.": LAYER for n in range(self.layers)} | {"": OUTSIDE_LAYERS}
        for prefix, shapes in buckets.items():
            share = math.ceil(sum(map(math.prod, shapes.values())) / self.ranks.size())
            start = rank * share  # counted from the start of the current tensor
            for name, shape in shapes.items():
                first, last = max(start, 0), min(start + share, math.prod(shape))
                start -= math.prod(shape)
                whole = (Block((slice(None),) * len(shape), (0,) * len(shape)),)
                for kind in ("weights/", "optimizer/exp_avg/", "optimizer/exp_avg_sq/"):
                    if first < last:
                        key = kind + prefix + name
                        yield Span(key, values(last - first), first, shape, shape, whole)

    def _measure(self, work: Callable[[int], int], ranks: Sequence[int]) -> Costs:
        """`work` returns the bytes of tensors that it read or wrote."""

        def cost(rank: int) -> Cost:
            before = _file_traffic()
            tensors = work(rank)
            return Cost(self.ranks.exchanged[rank], _file_traffic() - before - tensors)

        self.ranks.exchanged.clear()
        main, *others = self.ranks.run(cost, ranks).values()
        return max(others, key=sum), main


_counters = threading.local()


def _file_traffic() -> int:
    """The bytes that this thread has read and written by the kernel's count, less these reads."""
    text = Path("/proc/thread-self/io").read_text()
    fields = dict(line.split(": ") for line in text.splitlines())
    own = getattr(_counters, "own", 0)
    _counters.own = own + len(text)
    return int(fields["rchar"]) + int(fields["wchar"]) - own


def _manifest_at(step: int) -> Manifest:
    manifest = read_manifest(STORED_RUN / "checkpoints/step_00000003")
    return manifest.model_copy(update={"progress": replace(manifest.progress, step=step)})


def measure(size: int, **options: int) -> dict[str, Costs]:
    with simulated_ranks(size) as ranks, tempfile.TemporaryDirectory() as folder:
        job = Job(ranks, Path(folder), **options)
        return {"step": job.step(), "save": job.save(), "resume": job.resume()}


def main() -> None:
    torch.set_num_threads(1)
    measure(8, layers=1, metrics=4, checkpoints=1)  # or imports would count as reads
    print(f"{'':14}{'another rank':>28}{'rank 0':>28}")
    print(f"{'bytes':8}{'ranks':>6}" + f"{'exchanged':>14}{'in files':>14}" * 2)
    for size in map(int, sys.argv[1:] or (8, 16, 1024)):
        for name, (other, first) in measure(size).items():
            figures = "".join(f"{each:14,}" for each in (*other, *first))
            print(f"{name:8}{size:6}{figures}", flush=True)


if __name__ == "__main__":
    main()
