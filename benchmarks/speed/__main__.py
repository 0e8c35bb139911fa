"""The trainer's speed, beside what a user would pick instead.

python benchmarks/speed [PART ...] [--device cuda] [--peers NAME ...] [--compile] [--no-onednn]

A part is a model (reference, smollm2, esm2, llama-1b), or overhead, dispatch, scaling, growth or
profile. Without any, all run that suit the device.
"""

import argparse
import logging
import warnings

import comparison
import costs
import scaling
from peers import PEERS
from workloads import WORKLOADS

OTHER_PARTS = {
    "overhead": costs.loop_overhead,
    "dispatch": costs.dispatch,
    "profile": costs.profile,
    "scaling": scaling.over_ranks,
    "growth": scaling.over_steps_and_sizes,
}
DEFAULTS = {
    "cpu": ["reference", "smollm2", "esm2", *OTHER_PARTS],
    "cuda": ["reference", "smollm2", "esm2", "llama-1b", "dispatch"],
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--device", choices=DEFAULTS, default="cpu")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--no-onednn", action="store_true", help="every product by torch.mm")
    parser.add_argument("--compile", action="store_true", help="compile our layers")
    options = parser.parse_args()
    if unknown := set(options.parts) - {*WORKLOADS, *OTHER_PARTS}:
        parser.error(f"no such part: {', '.join(unknown)}")
    for part in options.parts or DEFAULTS[options.device]:
        print(f"\n## {part}", flush=True)
        if part in WORKLOADS:
            comparison.compare(WORKLOADS[part], options)
        else:
            OTHER_PARTS[part](options.device)
