import difflib
import subprocess
import sys
from pathlib import Path

import pytest
from public_api import Listing

import megatron_bridge
from megatron_bridge import events
from megatron_bridge.core.events.base import EVENTS

PINNED = Path(__file__).with_name("public_api.txt")
ROOT = Path(megatron_bridge.__file__).parents[1]

USERS_HOOK = """
from dataclasses import dataclass
from typing import Any

from megatron_bridge import Hook, Interval, Recipe, State, Trainer, events
from megatron_bridge.events import StepEnd
from megatron_bridge.hooks import EMA, Checkpoint, Export


@dataclass(frozen=True)
class Plateau(events.Event):
    loss: float


class Guard(Hook):
    limit: float = 10.0
    every = Interval(10)
    after = ("ema",)
    rewinds = False
    _skips: int = 0

    def on_gradients_ready(self, event: events.GradientsReady) -> None:
        if event.grad_norm > self.limit:
            self._skips += 1
            event.skip("too large")

    def on_step_end(self, event: StepEnd) -> None:
        event.run.log("skips", self._skips, reduce="max")
        event.run.emit(Plateau, loss=event.loss)
        event.run.log("skips", event.los)  # attr-defined
        event.run.log("skips", 1, reduce="median")  # arg-type

    def state_dict(self) -> dict[str, Any]:
        return {"skips": self._skips}


class Slow(EMA):
    decay = 0.9999

    def decay_at(self, updates: int) -> float:
        return min(self.decay, updates / (updates + 1))


hooks = [Guard(limit=5, every=100, after="ema"), Slow(), Checkpoint(every="1 h"), Export(path="x")]
state: State = Trainer(Recipe.load("tiny", ["seed=1"]), hooks).fit().state
Guard().limt = 1  # attr-defined
from megatron_bridge import Trainr  # attr-defined
from megatron_bridge.events import snake_case  # attr-defined
"""


@pytest.fixture(scope="module")
def listing():
    return Listing()


@pytest.mark.engine
def test_the_public_api_is_the_pinned_one(listing):
    difference = difflib.unified_diff(PINNED.read_text().splitlines(), listing.lines, n=0)
    if changes := [line for line in list(difference)[2:] if not line.startswith("@@")]:
        pytest.fail(
            "\n".join(["The public API has changed:", *changes])
            + "\nA line that is removed or changed breaks users' programs and recipes: undo that, "
            "unless all that the old line allowed still works. For additions, run\n"
            "  python tests/project/public_api.py > tests/project/public_api.txt",
            pytrace=False,
        )


def test_every_type_in_a_public_signature_is_public(listing):
    assert listing.internal_types == set()


def test_the_events_module_holds_the_built_in_events_and_nothing_else():
    ours = {e.__name__ for e in EVENTS.values() if e.__module__.startswith("megatron_bridge.core")}
    assert {name for name in vars(events) if not name.startswith("_")} == ours | {"Event"}
    assert set(events.__all__) == ours | {"Event"}


@pytest.mark.slow
def test_a_users_hook_type_checks_and_its_mistakes_do_not(tmp_path):
    (tmp_path / "mine.py").write_text(USERS_HOOK)
    # Found as an installed package is, which needs py.typed. Checking torch would take a minute.
    (tmp_path / "site").mkdir()
    (tmp_path / "site/megatron_bridge").symlink_to(ROOT / "megatron_bridge")
    skipped = "torch.*,transformers.*,numpy.*,megatron.*,rich.*,mlflow.*,wandb.*,datasets.*"
    skip = "follow_imports = skip\nfollow_imports_for_stubs = true"
    (tmp_path / "mypy.ini").write_text(f"[mypy]\nstrict = true\n[mypy-{skipped}]\n{skip}\n")
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "mine.py"],
        cwd=tmp_path,
        env={"PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
    )
    errors = [line for line in done.stdout.splitlines() if ": error: " in line]
    found = [(int(line.split(":")[1]), line.rpartition("[")[2].rstrip("]")) for line in errors]
    lines = enumerate(USERS_HOOK.splitlines(), 1)
    planted = [(number, line.partition("  # ")[2]) for number, line in lines if "  # " in line]
    assert found == planted, done.stdout + done.stderr
