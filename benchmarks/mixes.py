"""Trains random mixes of features, and checks the three promises on each.

python benchmarks/mixes.py 0-199            200 mixes, one for each core at a time
python benchmarks/mixes.py 17 --keep runs   one mix again, with its recipes, logs and runs kept
"""

import argparse
import multiprocessing
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from random_mixes.trial import Verdict

sys.path.append(str(Path(__file__).parents[1] / "tests"))


def seed_range(text: str) -> range:
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def run(arguments: argparse.Namespace, seed: int) -> "Verdict":
    import object_store
    from forks import start_fork_server
    from random_mixes.features import draw_mix
    from random_mixes.trial import describe, try_mix

    object_store.reach_no_store()
    start_fork_server()
    mix, started = draw_mix(seed), time.monotonic()
    if arguments.compiled:
        mix.recipe["kernels"] = "compiled"
    if arguments.keep:
        arguments.keep.mkdir(parents=True, exist_ok=True)
        verdict = try_mix(mix, Path(tempfile.mkdtemp(prefix=f"{seed}-", dir=arguments.keep)))
    else:
        with tempfile.TemporaryDirectory() as folder:
            verdict = try_mix(mix, Path(folder))
    report = f"Seed {seed} {verdict.kind} in {time.monotonic() - started:.0f} s"
    if verdict.kind != "passed":
        report += f", in the job {verdict.job}: {verdict.reason}\n{describe(mix)}"
    print(report, flush=True)
    return verdict


def main() -> int:
    from megatron_bridge.data.workers import usable_cores

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("seeds", nargs="+", type=seed_range, help="such as 17 or 0-199")
    parser.add_argument("--jobs", type=int, default=usable_cores(), help="mixes at a time")
    parser.add_argument("--keep", type=Path, help="keep each mix's files in a new folder here")
    parser.add_argument("--compiled", action="store_true", help="use the compiled kernels")
    arguments = parser.parse_args()

    seeds = [seed for each in arguments.seeds for seed in each]
    # Not threads: starting a process polls the others' too, and so can lose their exit status.
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        verdicts = dict(zip(seeds, pool.map(partial(run, arguments), seeds), strict=True))

    counts = Counter(each.kind for each in verdicts.values())
    print(f"\n{counts['passed']} passed, {counts['refused']} refused, {counts['failed']} failed")
    refusals = (each.reason for each in verdicts.values() if each.kind == "refused")
    for reason, count in Counter(re.sub(r"\d+", "N", each) for each in refusals).most_common():
        print(f"{count:4} refused: {reason}")
    if failed := [seed for seed, each in verdicts.items() if each.kind == "failed"]:
        print("The seeds that failed:", *failed)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
