"""Compares the trainer's throughput with transformers, Lightning and plain Megatron-Core.

A part is a model or a measurement. By default, all parts that suit the device run. The exit status
is 1 if a trainer fails or computes different results, or if `counts` misses a target.
"""

import argparse
import logging
import sys
import warnings
from contextlib import closing
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from peers import PEERS
from processes import CHECKOUT, ContenderPool
from workloads import WORKLOADS

MEASUREMENTS = {
    "counts": ("counts", "report"),
    "overhead": ("costs", "loop_overhead"),
    "dispatch": ("costs", "dispatch"),
    "profile": ("costs", "profile"),
    "scaling": ("scaling", "over_ranks"),
    "growth": ("scaling", "over_steps_and_sizes"),
}
DEFAULTS = {
    "cpu": ["reference", "smollm2", "esm2", "moe", *MEASUREMENTS],
    "cuda": ["llama-1b", "llama-8b", "olmoe", "fp8", "packed"],
}


def checkout(text):
    if not Path(text, "megatron_bridge", "__init__.py").exists():
        raise argparse.ArgumentTypeError(f"{text} is no checkout of this project")
    return Path(text).resolve()


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is below 1")
    return int(text)


def parse():
    parser = argparse.ArgumentParser("python benchmarks/speed", description=__doc__)
    add = parser.add_argument
    parts = [*WORKLOADS, *MEASUREMENTS]
    overrides = {"nargs": "+", "default": [], "metavar": "KEY=VALUE"}
    add("parts", nargs="*", metavar="PART", help=", ".join(parts))
    add("--device", choices=DEFAULTS, default="cpu")
    add(
        "--peers", nargs="*", choices=PEERS, help="the trainers to compare with; default: per model"
    )
    add("--set", action="extend", **overrides, help="overrides of our recipe")
    add("--variant", action="append", **overrides, help="also time ours with these overrides")
    add("--checkout", action="append", default=[], type=checkout, help="also time this checkout")
    add("--turns", type=positive, help="how many steps are timed")
    add("--limit", type=positive, metavar="SECONDS", help="timeout of a step, including start-up")
    add("--one-at-a-time", action="store_true", help="do not alternate steps; implied on CUDA")
    add("--tiny", action="store_true", help="shrink the models, to see that everything runs")
    add("--no-onednn", action="store_true", help="use torch.mm for every matmul")
    add("--profiled", choices=WORKLOADS, default="reference", help="the model for `profile`")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}. There are {', '.join(parts)}")
    if options.device == "cuda" and not import_module("torch").cuda.is_available():
        parser.error("--device cuda, but torch finds no GPU")
    if options.device == "cuda":
        options.one_at_a_time = True
    return options


def main():
    options = parse()
    parts = options.parts or DEFAULTS[options.device]
    passed = True
    spares = 2 if options.one_at_a_time and set(parts) & set(WORKLOADS) else 0
    with closing(ContenderPool(spares, options.limit)) as pool:
        for part in parts:
            print(f"\n## {part}", flush=True)
            if part in WORKLOADS:
                workload = WORKLOADS[part].shrunk() if options.tiny else WORKLOADS[part]
                workload = replace(workload, turns=options.turns or workload.turns)
                if not import_module("comparison").compare(workload, options, pool):
                    passed = False
            elif part == "dispatch" and not find_spec("lightning"):
                print("not run: lightning is not installed")
            else:
                module, function = MEASUREMENTS[part]
                if getattr(import_module(module), function)(options) is False:
                    passed = False
    return 0 if passed else 1


if __name__ == "__main__":
    sys.path.insert(1, str(CHECKOUT))  # the project need not be installed
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    sys.exit(main())
