"""Lists each node's devices and software versions, and finds nodes that differ from the rest."""

import platform
import re
import socket
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from megatron_bridge import __version__
from megatron_bridge.doctor.results import CheckResult, DoctorReport, Node, as_ranges
from megatron_bridge.engine.distributed.devices import DeviceClaim, device_problem


class Inventory(NamedTuple):
    """The hardware and software that one rank sees."""

    host: str
    devices: dict[str, str]
    """Device names by UUID. A launcher may show each rank only one of its node's GPUs."""
    versions: dict[str, str | None]


def take_inventory(device: str) -> Inventory:
    processor = _found_in("/proc/cpuinfo", r"model name\s*: (.+)") or platform.machine()
    devices = {"cpu": f"CPU ({processor})"}
    if device != "cpu" and torch.cuda.is_available():
        devices = {}
        with suppress(RuntimeError):  # the `device` check reports the reason
            for index in range(torch.cuda.device_count()):
                gpu = torch.cuda.get_device_properties(index)
                devices[str(gpu.uuid)] = gpu.name
    has_nccl = torch.version.cuda is not None and dist.is_nccl_available()
    versions = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "nccl": ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else None,
        "driver": _found_in("/proc/driver/nvidia/version", r"\s(\d+\.\d+(?:\.\d+)?)\s"),
        "megatron_core": _installed("megatron-core"),
        "transformer_engine": _installed("transformer-engine"),
        "megatron_bridge_hooks": __version__,
    }
    return Inventory(socket.gethostname(), devices, versions)


def group_into_nodes(inventories: Mapping[int, Inventory]) -> list[Node]:
    """A host whose ranks have different environments is listed once for each."""
    groups: dict[tuple[object, ...], list[int]] = {}
    for rank, each in sorted(inventories.items()):
        groups.setdefault((each.host, *each.versions.values()), []).append(rank)
    nodes = []
    for ranks in groups.values():
        devices = {key: name for rank in ranks for key, name in inventories[rank].devices.items()}
        first = inventories[ranks[0]]
        nodes.append(Node(first.host, ranks, sorted(devices.values()), first.versions))
    return nodes


def compare_nodes(report: DoctorReport) -> CheckResult:
    """Compare each node with the majority. In a tie, the first node sets the standard."""
    traits = [_traits(node) for node in report.nodes]
    usual = {
        key: Counter(each.get(key) for each in traits).most_common(1)[0][0] for key in traits[0]
    }
    problems: dict[int, str | None] = {}
    for node, own in zip(report.nodes, traits, strict=True):
        odd = [
            f"{key} is {own.get(key)}, not {value} as on other nodes"
            for key, value in usual.items()
            if own.get(key) != value
        ]
        problems |= dict.fromkeys(node.ranks, "; ".join(odd) or None)
    alike = f"{len(traits)} nodes with the same devices and versions"
    return report.summarize("nodes", problems, alike if len(traits) > 1 else "one node")


def device_problems(claims: Mapping[int, DeviceClaim]) -> dict[int, str | None]:
    """The device assignments that `train` would refuse, by offending rank."""
    if failed := [rank for rank, claim in claims.items() if claim.problem]:
        return {rank: claims[rank].problem for rank in failed}
    problem = device_problem([claims[rank] for rank in sorted(claims)])
    if problem is None:
        return {}
    holders = Counter(claim.gpu for claim in claims.values())
    without = [rank for rank, claim in claims.items() if claim.gpu is None]
    sharing = [rank for rank, claim in claims.items() if holders[claim.gpu] > 1]
    return dict.fromkeys(without or sharing, problem)


def describe_nodes(nodes: list[Node]) -> str:
    """Nodes with the same devices and versions share one entry."""
    alike: dict[tuple[tuple[str, str], ...], list[Node]] = {}
    for node in nodes:
        alike.setdefault(tuple(_traits(node).items()), []).append(node)
    entries = []
    for traits, group in alike.items():
        names = ", ".join(node.name for node in group)
        ranks = as_ranges(rank for node in group for rank in node.ranks)
        rows = [("node", names), ("ranks", ranks), *traits]
        entries.append("".join(f"{key:21}  {value}\n" for key, value in rows))
    return "\n".join(entries)


def _traits(node: Node) -> dict[str, str]:
    devices = ", ".join(f"{count} x {name}" for name, count in Counter(node.devices).items())
    return {key: value or "none" for key, value in {"devices": devices, **node.versions}.items()}


def _found_in(file: str, pattern: str) -> str | None:
    with suppress(OSError):
        if found := re.search(pattern, Path(file).read_text()):
            return found[1]
    return None


def _installed(package: str) -> str | None:
    with suppress(PackageNotFoundError):
        return version(package)
    return None
