"""The results of the checks, as printed rows and as `doctor.json`."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from itertools import groupby
from typing import Literal

Status = Literal["ok", "failed", "skipped"]

_MAX_SHOWN = 4


@dataclass(frozen=True)
class CheckResult:
    name: str
    status: Status
    detail: str
    ranks: list[int] = field(default_factory=list)
    """The ranks at fault, if they are known."""

    def row(self) -> str:
        status = "FAILED" if self.status == "failed" else self.status
        start = f"{self.name:10}  {status:7}  "
        return start + self.detail.replace("\n", "\n" + " " * len(start))


@dataclass(frozen=True)
class Node:
    name: str
    ranks: list[int]
    devices: list[str]
    versions: dict[str, str | None]


@dataclass
class DoctorReport:
    """The same on every rank. Its fields are the keys of `doctor.json`, and so are public."""

    world_size: int
    nodes: list[Node] = field(default_factory=list)
    checks: list[CheckResult] = field(default_factory=list)
    matmul_tflops: list[float] | None = None
    all_reduce_gb_per_second: float | None = None

    @property
    def failed(self) -> list[str]:
        return [check.name for check in self.checks if check.status == "failed"]

    def to_json(self) -> str:
        return json.dumps({"passed": not self.failed} | asdict(self), indent=2) + "\n"

    def name_ranks(self, ranks: Iterable[int]) -> str:
        """As in `ranks 8-9 on gpu02, rank 17 on gpu03`."""
        hosts = {rank: node.name for node in self.nodes for rank in node.ranks}
        by_host: dict[str | None, list[int]] = {}
        for rank in sorted(ranks):
            by_host.setdefault(hosts.get(rank), []).append(rank)
        if sum(map(len, by_host.values())) == self.world_size > 1:
            return "all ranks"
        names = []
        for host, own in by_host.items():
            name = f"{'ranks' if len(own) > 1 else 'rank'} {as_ranges(own)}"
            names.append(f"{name} on {host}" if host else name)
        return shortened(names, ", ")

    def summarize(self, name: str, problems: Mapping[int, str | None], if_none: str) -> CheckResult:
        """Combine the ranks' problems into one result. `if_none` is its text if there are none."""
        ranks_with: dict[str, list[int]] = {}
        for rank, problem in sorted(problems.items()):
            if problem is not None:
                ranks_with.setdefault(problem, []).append(rank)
        if not ranks_with:
            return CheckResult(name, "ok", if_none)
        # The rarest first: it is the likeliest cause.
        rarest = sorted(ranks_with.items(), key=lambda pair: len(pair[1]))
        lines = [f"{self.name_ranks(ranks)}: {problem}" for problem, ranks in rarest]
        at_fault = sorted(rank for ranks in ranks_with.values() for rank in ranks)
        return CheckResult(name, "failed", shortened(lines, "\n"), at_fault)


def as_ranges(ranks: Iterable[int]) -> str:
    """As in `0-3,8`."""
    ranges = []
    for _, pairs in groupby(enumerate(sorted(ranks)), key=lambda pair: pair[1] - pair[0]):
        first, *others = (rank for _, rank in pairs)
        ranges.append(f"{first}-{others[-1]}" if others else str(first))
    return ",".join(ranges)


def shortened(parts: list[str], separator: str) -> str:
    if len(parts) > _MAX_SHOWN:
        parts = [*parts[:_MAX_SHOWN], f"and {len(parts) - _MAX_SHOWN} more"]
    return separator.join(parts)
