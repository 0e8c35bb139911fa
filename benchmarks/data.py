"""Times shuffled reads, a step's wait for data, a seek far into a run, and `prepare`.

python benchmarks/data.py [read] [zarr] [wait] [seek] [prepare]
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import tokenizers
import transformers
import zarr

from megatron_bridge import Recipe, Trainer
from megatron_bridge.data.loading.feed import Feed, read_rows
from megatron_bridge.data.loading.stream_cursor import Peers
from megatron_bridge.data.sources.corpus import open_corpus
from megatron_bridge.data.stores.indexed import IndexedDatasetBuilder

REFERENCE_SHAPE = {
    "num_layers": 4,
    "hidden_size": 256,
    "ffn_hidden_size": 704,
    "num_attention_heads": 4,
    "num_query_groups": 2,
    "vocab_size": 8192,
    "seq_length": 512,
}
PARAGRAPHS = [
    each for name in sorted(topics) for each in topics[name].split("\n\n") if each.strip()
]


def recipe(folder: Path, **data: object) -> Recipe:
    return Recipe.from_dict(
        {
            "run_dir": tempfile.mkdtemp(dir=folder),
            "model": {"family": "llama", **REFERENCE_SHAPE},
            "data": {"cache_dir": folder / "cache", **data},
            "train": {"train_iters": 30, "global_batch_size": 8, "micro_batch_size": 4},
            "hooks": {"console": False, "checkpoint": False},
        }
    )


def random_ids(count: int) -> np.ndarray:
    return np.random.default_rng(count).integers(0, 8192, count, np.uint16)


def write_zarr(folder: Path, chunks: int) -> Path:
    path = folder / f"{chunks}.zarr"
    zarr.create_array(path, data=random_ids(chunks << 18), chunks=(1 << 18,), overwrite=True)
    return path


def write_indexed(prefix: Path, documents: int) -> Path:
    builder = IndexedDatasetBuilder(f"{prefix}.bin", np.uint16)
    for ids in random_ids(documents * 700).reshape(documents, -1):
        builder.add_document(ids, [len(ids)])
    builder.finalize(f"{prefix}.idx")
    return prefix


def write_text(path: Path, megabytes: float) -> Path:
    lines = "".join(json.dumps({"text": text}) + "\n" for text in PARAGRAPHS)
    with path.open("w") as file:
        for _ in range(round(megabytes * 1e6 / len(lines))):
            file.write(lines)
    return path


def write_tokenizer(folder: Path) -> Path:
    pairs = tokenizers.ByteLevelBPETokenizer()
    pairs.train_from_iterator(PARAGRAPHS, 8192, special_tokens=["<end>"], show_progress=False)
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=pairs._tokenizer, eos_token="<end>"
    )
    wrapped.save_pretrained(folder / "tokenizer")
    return folder / "tokenizer"


def reading(folder: Path) -> None:
    """The processor time of a shuffled sample, with its checksums or its check for changes."""
    text, indexed = write_text(folder / "a.jsonl", 20), write_indexed(folder / "a", 20_000)
    np.save(folder / "a.npy", random_ids(1 << 24))
    for name, data in {
        "prepared text": {"train": text},
        "prepared text, packed": {"train": text, "packing": True},
        "prepared text, packed and cut": {"train": text, "packing": True, "whole_documents": False},
        "indexed": {"train": indexed},
        "indexed, packed and cut": {"train": indexed, "packing": True, "whole_documents": False},
        "NumPy": {"train": folder / "a.npy"},
    }.items():
        feed, seconds = Feed(open_corpus(recipe(folder, **data)), 0, Peers()), []
        for turn in range(7):
            draw = feed.draw(turn * 2048, 2048, [])
            started = time.process_time()
            read_rows(feed.parts, draw)
            seconds.append(time.process_time() - started)
        print(f"{name}: {statistics.median(seconds) / 2048 * 1e6:.1f} µs a sample")


def zarr_reads(folder: Path) -> None:
    """Compares reading samples singly with one fused read of 64 prefetched batches of 32."""
    for chunks, window in [(16, None), (128, None), (1024, None), (1024, 64 * 512)]:
        path = write_zarr(folder, chunks)
        settings = recipe(folder, train=path, shuffle_window=window)
        feed, array = Feed(open_corpus(settings), 0, Peers()), zarr.open_array(path)
        count = 32 * settings.data.prefetch
        single, fused = [], []
        for turn in range(3):
            draw = feed.draw(turn * count, count, [])
            started = time.perf_counter()
            expected = [array[index * 512 : index * 512 + 513] for index in draw.indices]
            middle = time.perf_counter()
            rows = read_rows(feed.parts, draw)
            single.append(count / (middle - started))
            fused.append(count / (time.perf_counter() - middle))
            assert all(
                (row.labels == ids[1:]).all() for row, ids in zip(rows, expected, strict=True)
            )
        one, many = statistics.median(single), statistics.median(fused)
        print(f"{chunks} chunks, window {window}:", end=" ")
        print(f"{one:,.0f} samples/s singly, {many:,.0f} fused, {many / one:.1f}x")


def waiting(folder: Path) -> None:
    text, store = write_text(folder / "a.jsonl", 5), write_zarr(folder, 128)
    indexed = write_indexed(folder / "a", 5000)
    blend = [{"path": indexed}, {"path": store}, {"path": text, "streaming": True}]
    tokenizer = write_tokenizer(folder)
    for name, data in {
        "prepared text": {"train": text},
        "Zarr": {"train": store},
        "a packed blend of indexed, Zarr and stream": {
            "train": blend,
            "blend": "even",
            "packing": True,
        },
    }.items():
        result = Trainer(recipe(folder, tokenizer=tokenizer, **data)).fit()
        lines = list(map(json.loads, (result.directory / "metrics.jsonl").read_text().splitlines()))
        waits = [line["data_wait_seconds"] for line in lines]
        steps = [8 * 512 / line["tokens_per_second"] for line in lines]
        later = sum(waits[1:]) / sum(steps[1:])
        print(f"{name}: first step {waits[0] * 1e3:.0f} ms, then {later:.3%} of each")


def seeking(folder: Path) -> None:
    for count in (3, 300, 2000):
        train = [
            {"path": write_indexed(folder / f"{count}_{i}", 60_000 // count), "weight": 0.97**i}
            for i in range(count)
        ]
        started = time.perf_counter()
        corpus = open_corpus(settings := recipe(folder, train=train))
        opened = time.perf_counter()
        with closing(Feed(corpus, settings.seed, Peers())) as feed:
            feed.go_to(10**9, {})
            read_rows(feed.parts, feed.draw(10**9, 1024, []))
        seek = time.perf_counter() - opened
        written = len(list(folder.glob("cache/*")))
        print(
            f"{count} sources: open {opened - started:.2f} s, seek and read 1,024 samples "
            f"{seek:.3f} s, {written} index files"
        )


def preparing(folder: Path) -> None:
    tokenizer = write_tokenizer(folder)
    # A child inherits its parent's peak memory, so a small intermediate process starts it.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    for megabytes, workers in [(0.5, 2), (20, 1), (20, 2), (200, 2)]:
        command = [
            sys.executable,
            "-m",
            "megatron_bridge",
            "prepare",
            "tiny",
            f"--workers={workers}",
        ]
        command += [f"data.train={write_text(folder / 'a.jsonl', megabytes)}"]
        command += [f"data.tokenizer={tokenizer}", f"data.cache_dir={folder / 'cache'}"]
        started = time.perf_counter()
        output = subprocess.check_output([sys.executable, "-c", measure, *command], text=True)
        seconds = time.perf_counter() - started
        peak = int(output.split()[-1]) / 1024
        print(f"{megabytes} MB, {workers} workers: {seconds:.1f} s, largest process {peak:.0f} MiB")


def main() -> None:
    parts = {
        "read": reading,
        "zarr": zarr_reads,
        "wait": waiting,
        "seek": seeking,
        "prepare": preparing,
    }
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
