"""Follows the runs' records of their parents, so that a branch is drawn with its trunk."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from megatron_bridge.checkpoint.run_folder import read_parent
from megatron_bridge.config.secrets import without_secrets
from megatron_bridge.errors import InputError
from megatron_bridge.notices import as_plain_text
from megatron_bridge.report.records import RunRecords, is_readable, read_run
from megatron_bridge.storage.locations import Location, locate

_MOST_ANCESTORS = 100
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Relative:
    """A run of the report. `step` is where it branched, and None unless it is a branch."""

    location: Location
    records: RunRecords
    step: int | None = None
    parent: "Relative | None" = None
    note: str = ""
    """Why its parent is missing."""

    def branch_point(self, x_axis: str) -> float | None:
        """On the x axis. A branch counts on from its ancestors, so their metrics can tell."""
        if self.step is None or x_axis == "step":
            return self.step
        points = [(0.0, 0.0)]
        # A parent has no metrics up to its own branch point, where this run may have left it.
        run, last, seen = self.parent, self.step, {self}
        while run is not None and run not in seen:  # records may form a circle
            points += [each for each in _steps_and_xs(run) if each[0] <= last]
            seen.add(run)
            last, run = min(last, run.step or 0), run.parent
        points += [each for each in _steps_and_xs(self) if each[0] > self.step]
        steps, xs = zip(*sorted(points), strict=True)
        return float(np.interp(self.step, steps, xs)) if steps[-1] >= self.step else None


def _steps_and_xs(run: Relative) -> list[tuple[float, float]]:
    xs, steps = run.records.curves.get("step", ((), ()))
    return list(zip(steps, xs, strict=True))


def read_family(named: Sequence[Location], x_axis: str) -> list[Relative]:
    """The ancestors that were not named, and then the named runs in their order."""
    runs = [Relative(location, read_run(location, x_axis)) for location in named]
    known = {_identity(run.location): run for run in runs}
    buckets = {_bucket(location) for location in named}

    def find(recorded: str, branch: Relative) -> Relative:
        location = locate(recorded)
        if isinstance(location, Path) and isinstance(branch.location, Path):
            location = branch.location / location
        if (identity := _identity(location)) not in known:
            # The record is someone else's text, which must not choose whom we contact.
            if _bucket(location) not in (None, *buckets):
                raise InputError(f"{location} is in a bucket that you have not named. Add it.")
            if len(runs) - len(named) >= _MOST_ANCESTORS:
                raise InputError(
                    f"a report follows only {_MOST_ANCESTORS} parents. Add {location}."
                )
            known[identity] = Relative(location, read_run(location, x_axis))
            runs.insert(0, known[identity])
            waiting.append(known[identity])
        return known[identity]

    waiting = list(runs)
    while waiting:
        run = waiting.pop(0)
        try:
            if is_readable(run.location / "parent.json") and (record := read_parent(run.location)):
                run.step = min(max(record.step, 0), 1 << 62)
                try:
                    run.parent = find(record.run, run)
                except InputError:
                    if not (moved := _namesake(record.run, run, runs[-len(named) :])):
                        raise
                    run.parent = moved
        except (InputError, OSError, ValueError) as error:
            run.note = as_plain_text(without_secrets(f"Its parent is left out: {error!s:.500}"))
            _log.warning("%s is a branch. %s", as_plain_text(str(run.location)), run.note)
    return runs


def _namesake(recorded: str, branch: Relative, named: Sequence[Relative]) -> Relative | None:
    """The named run that a parent has become, after it was moved or downloaded."""
    found = [
        run
        for run in named
        if run is not branch and Path(_identity(run.location)).name == Path(recorded).name
    ]
    return found[0] if len(found) == 1 else None


def _identity(location: Location) -> str:
    return os.path.realpath(location) if isinstance(location, Path) else str(location)


def _bucket(location: Location) -> str | None:
    return None if isinstance(location, Path) else "/".join(str(location).split("/")[:3])
