"""Real ranks that meet, or say why they cannot. Nodes and GPUs are stand-ins, and networks real."""

import functools
import os
import socket
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from forks import run_forked
from hosts import two_hosts
from support import on_ranks

from megatron_bridge import InputError, Placement
from megatron_bridge.engine.distributed import network
from megatron_bridge.engine.distributed.connection import connect
from megatron_bridge.engine.distributed.devices import claim_device, device_problem


def showing(*gpus, set_device=lambda index: None):
    """torch's view of a node whose visible GPUs have these UUIDs."""
    return patch.multiple(
        torch.cuda,
        is_available=lambda: bool(gpus),
        device_count=lambda: len(gpus),
        set_device=set_device,
        get_device_properties=lambda index: SimpleNamespace(uuid=gpus[index]),
    )


def claims_of(views, own_host_ids=False):
    claims = []
    for rank, gpus in enumerate(views):
        variables = {"NCCL_HOSTID": f"rank{rank}"} if own_host_ids else {}
        with showing(*gpus), patch.dict(os.environ, variables, clear=True):
            place = Placement(rank=rank, world_size=len(views), local_rank=rank)
            claims.append(claim_device("cuda", place))
    return [claim.device for claim in claims], device_problem(claims)


def test_a_rank_chooses_among_the_gpus_that_it_sees():
    assert claims_of(["ab", "ab"]) == (["cuda:0", "cuda:1"], None)
    assert claims_of(["a", "b"]) == (["cuda:0", "cuda:0"], None)
    assert claims_of(["ab", "ab", "cd", "cd"]) == (["cuda:0", "cuda:1"] * 2, None)
    assert claims_of(["a", "a"], own_host_ids=True) == (["cuda:0", "cuda:0"], None)
    assert "ranks 0 and 1 have the same one" in claims_of(["a", "a"])[1]
    assert "ranks 0 and 2 have the same one" in claims_of(["ab"] * 3)[1]


def fail_to_start(index):
    raise RuntimeError("CUDA error: system has unsupported display driver")


def errors_with_one_bad_node(recipes, placement):
    def error_of(recipe, view):
        with view, pytest.raises(InputError) as caught, connect(recipe, placement):
            pass
        return str(caught.value)

    is_bad, good = placement.rank == 1, showing("a")
    wrong_interface = patch.dict(os.environ, {network.VARIABLE: "absent0"} if is_bad else {})
    with patch.object(socket, "gethostname", lambda: f"node{placement.rank}"):
        return [
            error_of(recipes["auto"], showing() if is_bad else good),
            error_of(recipes["cuda"], showing() if is_bad else good),
            error_of(recipes["auto"], showing("b", set_device=fail_to_start) if is_bad else good),
            error_of(recipes["cpu"], wrong_interface),
        ]


@pytest.mark.slow
def test_every_rank_names_the_node_that_cannot_join(workspace):
    recipes = {device: workspace.recipe({"device": device}) for device in ("auto", "cuda", "cpu")}
    errors, others = on_ranks(functools.partial(errors_with_one_bad_node, recipes), 2)
    assert errors == others
    assert "finds no GPU on node1, though other ranks have one" in errors[0]
    assert " on node1. Set device=cpu." in errors[1]
    assert "GPU 0 of node1 does not start (CUDA error: system has unsupported" in errors[2]
    assert "GLOO_SOCKET_IFNAME names absent0, and node1 has only" in errors[3]


def meet_across_nodes(recipe, hosts, placement):
    hosts[placement.rank].enter()
    os.environ.pop(network.VARIABLE, None)
    # As on Debian, the first node's name means loopback to that node alone.
    first_node = ["127.0.1.1", hosts[0].address][placement.rank]
    placement = replace(placement, on_one_machine=False, rendezvous=f"tcp://{first_node}:29500")
    with connect(recipe, placement) as world:
        total = torch.tensor([placement.rank + 1])
        dist.all_reduce(total, group=world.background_group)
    os.environ[network.VARIABLE] = "idle"
    with pytest.raises(ConnectionError) as caught, connect(recipe, placement):
        pass
    return total.item(), str(caught.value)


@pytest.mark.slow
def test_gloo_takes_the_route_to_the_rendezvous_unless_the_user_chooses(workspace):
    with two_hosts() as hosts:
        results = on_ranks(functools.partial(meet_across_nodes, workspace.recipe(), hosts), 2)
    for total, error in results:
        assert total == 3
        assert "over idle (" in error
        assert "Set GLOO_SOCKET_IFNAME to an interface that reaches all nodes" in error


SLOW_TO_SAVE = """
trap "sleep 2; touch saved; exit" USR1
sleep 1; kill -USR1 $PPID; sleep 60 & wait
"""


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "is_saved"), [(0, False), (100, True)])
def test_torchrun_gives_a_rank_the_time_to_save_that_it_is_told(
    tmp_path, monkeypatch, seconds, is_saved
):
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(seconds))
    options = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    options += " --signals-to-handle SIGUSR1 --no-python bash -c"
    done = run_forked("megatron_bridge.launch.torchrun", [*options.split(), SLOW_TO_SAVE], tmp_path)
    assert "closing signal SIGUSR1" in done.stderr
    assert (tmp_path / "saved").exists() == is_saved
