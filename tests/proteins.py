"""Random proteins, and a tiny ESM-2 to train on them."""

import random

ESM2 = {
    "model.family": "esm2",
    "model.num_query_groups": None,
    "model.seq_length": 32,
    "optimizer.lr": 1e-3,
}


def proteins(count, longest=50, seed=0):
    draw = random.Random(seed)
    lengths = [3 + int((longest - 3) * draw.random() ** 2) for _ in range(count)]
    return ["".join(draw.choices("ACDEFGHIKLMNPQRSTVWY", k=length)) for length in lengths]


def fasta(sequences):
    return "".join(f">protein {n}\n{each}\n" for n, each in enumerate(sequences))
