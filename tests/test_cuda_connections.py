import os
from unittest.mock import patch

import pytest
import torch

from megatron_bridge import Placement, Trainer
from megatron_bridge.config.sections.parallel import ParallelConfig
from megatron_bridge.cuda_connections import VARIABLE, set_cuda_connections
from megatron_bridge.training import trainer

HOPPER, BLACKWELL, BROKEN = "echo 9.0; echo 9.0", "echo 10.0; echo 10.3", "echo Failed; exit 9"
FSDP = {"shard": "parameters"}


def after(workspace, layout, nvidia_smi=HOPPER, given=None, device="auto"):
    workspace.write("bin/nvidia-smi", f"#!/bin/sh\n{nvidia_smi}\n").chmod(0o755)
    variables = {"PATH": str(workspace.folder / "bin")} | ({VARIABLE: given} if given else {})
    with patch.dict(os.environ, variables, clear=True):
        set_cuda_connections(ParallelConfig(**layout), device, is_main=True)
        return os.environ.get(VARIABLE)


@pytest.mark.parametrize(
    ("layout", "options", "expected"),
    [
        ({"tp": 2}, {}, "1"),
        ({"cp": 2}, {}, "1"),
        ({"tp": 2}, {"nvidia_smi": BROKEN}, "1"),
        ({"tp": 2}, {"nvidia_smi": BLACKWELL}, None),
        ({"tp": 2}, {"device": "cpu"}, None),
        ({"tp": 2}, {"given": "8"}, "8"),
        ({"pp": 2}, {}, None),
        ({"tp": 2} | FSDP, {}, None),
        (FSDP, {"given": "32"}, "32"),
    ],
)
def test_one_connection_is_for_tp_and_cp_before_blackwell(workspace, layout, options, expected):
    assert after(workspace, layout, **options) == expected


def test_fsdp_never_gets_one_connection_and_says_so(workspace, notices):
    assert after(workspace, FSDP, given="1") is None
    assert "=1 keeps FSDP from overlapping" in notices.text


def test_a_script_that_has_started_cuda_is_told_to_set_it(workspace, notices, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    after(workspace, {"tp": 2})
    assert f"Set {VARIABLE}=1 in the job's environment" in notices.text


def test_the_trainer_sets_it_before_its_plan_can_import_megatron(workspace, monkeypatch):
    def stop_at_the_plan(*_, **__):
        raise InterruptedError(os.environ.get(VARIABLE))

    monkeypatch.setattr(trainer, "make_plan", stop_at_the_plan)
    recipe = workspace.recipe({"device": "cuda", "parallel.tp": 2})
    with patch.dict(os.environ, PATH="", clear=True), pytest.raises(InterruptedError, match=r"^1$"):
        Trainer(recipe, placement=Placement(world_size=2)).fit()
