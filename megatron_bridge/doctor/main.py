"""What each rank runs for `doctor`: joins the others, then runs the checks. Rank 0 reports."""

import logging
import signal
import sys
import time
from pathlib import Path

from megatron_bridge.doctor.checks import CheckRunner
from megatron_bridge.doctor.nodes import describe_nodes
from megatron_bridge.doctor.rendezvous import RendezvousError, StoreGroup
from megatron_bridge.doctor.results import DoctorReport
from megatron_bridge.doctor.shared_folder import remove_scratch, scratch_folder
from megatron_bridge.doctor.timeouts import call_with_timeout
from megatron_bridge.placement import Placement
from megatron_bridge.storage.durable import write_durably

JSON_FILE = "doctor.json"

_FILE_SECONDS = 10.0


def run_doctor(
    run_dir: Path, device: str, timeout: float, job_id: str, placement: Placement
) -> bool:
    """Return whether all checks passed. `job_id` is unique, and names the scratch folder."""
    started = time.monotonic()
    is_main = placement.rank == 0
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # to clean up
    logging.getLogger("megatron_bridge").setLevel(logging.ERROR)  # hides the test runs' notices
    if is_main:  # if this job is killed, an earlier job's report must not be left behind
        call_with_timeout(_FILE_SECONDS, (run_dir / JSON_FILE).unlink)
    try:
        group = StoreGroup(placement, timeout, job_id)
        job_id = group.job_id
        scratch = scratch_folder(run_dir, job_id)
        runner = CheckRunner(group, placement, scratch, device, timeout)
        report = runner.report
        for check in runner.checks():
            if is_main and check is report.checks[0] and report.nodes:
                print(describe_nodes(report.nodes))
            if is_main:
                print(check.row(), flush=True)
    except BaseException as error:
        remove_scratch(run_dir, job_id)  # on each rank: the last to stop may still have written
        if not isinstance(error, RendezvousError):
            raise
        print(f"error: rank {placement.rank} {error}.", file=sys.stderr, flush=True)
        return False
    if is_main:
        remove_scratch(run_dir, job_id)
        _write_report(report, run_dir / JSON_FILE, time.monotonic() - started)
    group.leave()
    return not report.failed


def _write_report(report: DoctorReport, file: Path, seconds: float) -> None:
    def write() -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_durably(file, report.to_json().encode())

    problem = call_with_timeout(_FILE_SECONDS, write).problem
    stored = f"Could not write {file} ({problem})." if problem else f"Wrote {file}."
    verdict = f"FAILED: {', '.join(report.failed)}" if report.failed else "No fault"
    print(f"\n{verdict}, after {seconds:.0f} s. {stored}", flush=True)
