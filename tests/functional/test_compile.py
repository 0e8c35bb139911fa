"""`compile: true` changes the speed, and nothing that a hook or a checkpoint sees."""

import shutil

import pytest
import torch
from support import assert_same_metrics, read_tensors

CHANGES = {"model.num_layers": 2, "hooks.layer_statistics": {"every": 2}}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_compiled_layers_give_the_same_run(workspace, device, monkeypatch):
    # Probing the processor's vector instructions would take longer than compiling the layers.
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)
    (expected,) = workspace.fit(CHANGES)
    torch.compiler.reset()
    graphs = torch._dynamo.utils.counters["stats"]
    graphs.clear()
    (outcome,) = workspace.fit(CHANGES, {"compile": True, "device": device})
    assert graphs["unique_graphs"] > 0
    assert_same_metrics(outcome, expected)
    assert read_tensors(outcome.checkpoint()).keys() == read_tensors(expected.checkpoint()).keys()
