"""How far 20 steps of an optimizer are from a plain loop, and from those in other layouts.

python benchmarks/optimizer_gaps.py
"""

import functools
import sys
import tempfile
from pathlib import Path

import torch

TESTS = Path(__file__).parents[1] / "tests"
sys.path += [str(TESTS), str(TESTS / "engine" / "optim")]

import test_any_optimizer as tested  # noqa: E402
from reference_models import Tape, as_llama  # noqa: E402
from support import Workspace, in_one_launch  # noqa: E402

from megatron_bridge.testing import Interrupt  # noqa: E402

TORCHS_MUON = functools.partial(
    tested.muon_and_adamw, kind=torch.optim.Muon, adjust_lr_fn="match_rms_adamw"
)
CASES = {name: (each, tested.PLAIN[name]) for name, each in tested.OPTIMIZERS.items()}
CASES["muon, bf16"] = tested.MUON | {"options": {}}, TORCHS_MUON
LAYOUTS = [
    *({"shard": shard} for shard in ("none", "optimizer", "gradients", "parameters")),
    {"tp": 2, "sequence_parallel": True},
    {"pp": 2, "vpp": 2},
    {"cp": 2},
]
STOPS = {7: {"tp": 2}, 14: {"shard": "parameters"}}


def losses_and_weights(outcome):
    return outcome.column("loss"), as_llama(tested.weights_of(outcome))


def gaps(reference, others):
    """The largest relative difference of a loss, and the largest absolute one of a weight."""
    losses, weights = losses_and_weights(reference)
    loss = max(abs(a / b - 1) for other, _ in others for a, b in zip(other, losses, strict=True))
    weight = max((other[k] - w).abs().max() for _, other in others for k, w in weights.items())
    return f"{loss:>12.1e}{weight:>10.1e}"


def measure(space, optimizer, plain):
    settings = tested.LONG | {"optimizer": optimizer}
    resumed = settings | {"run_dir": space.folder / "resumed"}
    jobs = {str(each): (space.recipe(settings, {"parallel": each}), []) for each in LAYOUTS}
    for stop, layout in STOPS.items():
        jobs[stop] = space.recipe(resumed, {"parallel": layout}), [Interrupt(at=stop)]
    outcomes = in_one_launch(jobs, nproc=2)[0]
    (reference,) = space.fit(settings, hooks=[Tape()])
    comparisons = (
        [tested.plain_loop(reference, plain)],
        [losses_and_weights(outcomes[str(each)]) for each in LAYOUTS],
        [losses_and_weights(space.fit(resumed)[0])],
    )
    return "".join(gaps(reference, others) for others in comparisons)


def main():
    rows = {"loss, weight": "".join(f"{each:>22}" for each in ("plain loop", "layouts", "resumes"))}
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            rows[name] = measure(Workspace(Path(folder)), *case)
    for name, row in rows.items():
        print(f"{name:<14}{row}")


if __name__ == "__main__":
    main()
