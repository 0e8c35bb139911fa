"""A recipe that is built in Python round-trips through text, or is refused with the reason."""

import functools
import math
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest
import torch

from megatron_bridge import Code, Hook, Recipe, RecipeError
from megatron_bridge.hooks import EMA
from megatron_bridge.losses import CrossEntropy, Distillation, Schedule, ZLoss
from megatron_bridge.planning.plan import make_plan


class Guard(Hook):
    limit: float = 10
    log: Path | None = None
    measure: Code = math.hypot
    anything: Any = None


def teacher():
    return torch.nn.Embedding(257, 257)


@pytest.mark.parametrize("suffix", ["yaml", "json"])
def test_hooks_and_losses_round_trip(workspace, suffix):
    hooks = {
        "guard": Guard(limit=1e-5, log=Path("a ${b}.log"), measure=teacher, every="2k tokens"),
        "ema": EMA(decay=0.9, start="3 steps"),
    }
    fading = Schedule(cosine={0: 1, 1000: 0}, unit="tokens")
    loss = (
        CrossEntropy(label_smoothing=0.1) + 1e-4 * ZLoss() + fading * Distillation(teacher=teacher)
    )
    loss = loss.with_options(normalize_weights=True, dtype_policy="strict")
    recipe = Recipe.from_dict(workspace.recipe().to_dict() | {"hooks": hooks, "loss": loss})
    again = Recipe.load(workspace.write(f"sub/r.{suffix}", getattr(recipe, f"to_{suffix}")()))
    assert again.to_dict() == recipe.to_dict()
    assert again.hooks["ema"]["type"] == "megatron_bridge.hooks:EMA"
    plan = make_plan(again, (), 1)
    assert plan.hooks["ema"] == hooks["ema"]
    assert plan.hooks["guard"].model_dump(mode="json") == hooks["guard"].model_dump(mode="json")
    assert plan.loss.terms["distillation"].weight == fading
    assert plan.loss.terms["distillation"].load_teacher(torch.float32).weight.shape == (257, 257)
    assert list(plan.loss.terms.values())[:2] == list(loss.terms.values())[:2]
    assert (plan.loss.normalize_weights, plan.loss.dtype_policy) == (True, "strict")


def local_hook():
    class Local(Hook):
        pass

    return Local()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (Guard(measure=lambda: 0), "measure: a lambda has no name to import. Define it with `def`"),
        (local_hook(), "Local is defined inside a function, so it cannot be imported"),
        (Guard(measure=functools.partial(max, 0)), "measure: .* is an object with state"),
        (Guard(anything=torch.ones(1)), "anything: .* cannot be written in a recipe"),
        (Guard(anything={1, 2}), r"anything: \{1, 2\} would come back as \[1, 2\]"),
        (Guard(limit=math.inf), "limit: JSON cannot hold inf"),
        ({"type": "a.py:B", "build": lambda: 0}, "build: a recipe cannot hold <function"),
    ],
)
def test_what_cannot_be_written_is_refused_with_the_reason(workspace, entry, message):
    with pytest.raises(RecipeError, match=f"hooks.mine[:.].*{message}"):
        workspace.recipe({"hooks.mine": entry})


def test_a_script_is_named_by_its_file_only_if_importing_it_is_safe(workspace):
    head = "from megatron_bridge.config.references import reference_of\ndef build(): ...\n"
    guarded = workspace.write(
        "a.py", head + "if __name__ == '__main__': print(reference_of(build))"
    )
    bare = workspace.write("b.py", head + "reference_of(build)")
    first, second, third = (
        subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=60)
        for arguments in ([guarded], [bare], ["-c", bare.read_text()])
    )
    assert first.stdout == f"{guarded}:build\n"
    assert "would run again if it were imported" in second.stderr
    assert "defined in a notebook or a prompt" in third.stderr
