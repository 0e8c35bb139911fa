"""How `doctor` judges what it has measured, for clusters that the tests cannot have."""

import pytest

from megatron_bridge.doctor import nodes, shared_folder, speed, training_checks
from megatron_bridge.doctor.nodes import Inventory, compare_nodes, describe_nodes, group_into_nodes
from megatron_bridge.doctor.results import DoctorReport
from megatron_bridge.engine.distributed.devices import DeviceClaim

VERSIONS = {"torch": "2.13.0", "driver": "580.65"}


def cluster(*hosts):
    """Of (GPUs' names, versions), with a rank for each GPU that sees only that one."""
    ranks = [
        Inventory(f"gpu{number}", {f"uuid-{number}-{index}": name}, versions)
        for number, (names, versions) in enumerate(hosts)
        for index, name in enumerate(names)
    ]
    return DoctorReport(len(ranks), group_into_nodes(dict(enumerate(ranks))))


@pytest.mark.parametrize(
    ("odd", "said"),
    [
        ((["H100"], VERSIONS), "rank 0 on gpu0: devices is 1 x H100, not 2 x H100"),
        ((["A100"] * 2, VERSIONS), "ranks 0-1 on gpu0: devices is 2 x A100, not 2 x H100"),
        ((["H100"] * 2, VERSIONS | {"driver": None}), "gpu0: driver is none, not 580.65"),
    ],
)
def test_the_odd_node_is_the_one_in_the_minority(odd, said):
    usual = (["H100"] * 2, VERSIONS)
    report = cluster(odd, usual, usual)
    check = compare_nodes(report)
    assert (check.status, check.ranks) == ("failed", report.nodes[0].ranks)
    assert said in check.detail
    assert "gpu1, gpu2" in describe_nodes(report.nodes)
    assert compare_nodes(cluster(usual, usual)).status == "ok"


@pytest.mark.parametrize(
    ("gpus", "at_fault"),
    [("abc", []), ([None] * 3, []), (["a", None, "c"], [1]), ("aba", [0, 2])],
)
def test_ranks_without_a_gpu_of_their_own_are_at_fault(gpus, at_fault):
    claims = [DeviceClaim("gpu0", "cuda:0" if gpu else "cpu", gpu) for gpu in gpus]
    assert list(nodes.device_problems(dict(enumerate(claims)))) == at_fault


def test_a_slow_gpu_stands_out_sooner_than_a_slow_cpu():
    rates = dict(enumerate([700.0, 650.0, 720.0, 520.0, 200.0, 690.0]))
    assert speed.slow_ranks(rates, "cuda") == [3, 4]
    assert speed.slow_ranks(rates, "cpu") == [4]
    assert speed.slow_ranks({0: 400.0, 1: 700.0}, "cuda") == [0]


def test_a_rank_whose_writes_stay_on_its_own_node_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_folder, "_VISIBILITY_SECONDS", 0)
    lower, overlay = (
        shared_folder.scratch_folder(tmp_path / name, "job") for name in ("lower", "upper")
    )
    for rank, view in enumerate([lower, overlay]):
        assert shared_folder.make_scratch(view) is None
        assert shared_folder.write_marker(view, rank) is None
    assert list(shared_folder.find_missing_markers(lower, 2)) == [1]


@pytest.mark.parametrize(
    ("world_size", "layouts"),
    [(9, ["tp=3", "pp=3 vpp=2"]), (11, []), (1024, ["tp=2", "pp=2 vpp=2"])],
)
def test_the_layouts_fit_the_world_size(world_size, layouts):
    assert list(training_checks.other_layouts(world_size))[1:] == [*layouts, "shard=parameters"]
