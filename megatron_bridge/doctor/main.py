"""One rank's part in `doctor`, from meeting the others to the report. Rank 0 speaks for all."""

import logging
import signal
import sys
import time
from pathlib import Path

from megatron_bridge.doctor.checks import Examination
from megatron_bridge.doctor.nodes import describe_nodes
from megatron_bridge.doctor.rendezvous import CutOff, Meeting
from megatron_bridge.doctor.results import Findings
from megatron_bridge.doctor.shared_folder import remove_scratch, scratch_folder
from megatron_bridge.doctor.timeouts import call_within
from megatron_bridge.placement import Placement

JSON_FILE = "doctor.json"

_FILE_SECONDS = 10.0


def visit(run_dir: Path, device: str, timeout: float, name: str, placement: Placement) -> bool:
    """Whether there is no fault. `name` is this job's alone, and names its scratch folder."""
    started, is_main = time.monotonic(), placement.rank == 0
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # to clean up
    logging.getLogger("megatron_bridge").setLevel(logging.ERROR)  # the trials' resumes are no news
    if is_main:  # if this job is killed, an earlier one's verdict must not pass for its own
        call_within(_FILE_SECONDS, (run_dir / JSON_FILE).unlink)
    try:
        meeting = Meeting(placement, timeout, name)
        name = meeting.name
        scratch = scratch_folder(run_dir, name)
        examination = Examination(meeting, placement, scratch, device, timeout)
        findings = examination.findings
        for check in examination.checks():
            if is_main and check is findings.checks[0] and findings.nodes:
                print(describe_nodes(findings.nodes))
            if is_main:
                print(check.row(), flush=True)
    except BaseException as error:
        remove_scratch(run_dir, name)  # on each rank, since the last to stop may still have written
        if not isinstance(error, CutOff):
            raise
        print(f"error: rank {placement.rank} {error}.", file=sys.stderr, flush=True)
        return False
    if is_main:
        remove_scratch(run_dir, name)
        _conclude(findings, run_dir / JSON_FILE, time.monotonic() - started)
    meeting.leave()
    return not findings.failed


def _conclude(findings: Findings, file: Path, seconds: float) -> None:
    def write() -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(findings.to_json())

    problem = call_within(_FILE_SECONDS, write).problem
    stored = f"Could not write {file} ({problem})." if problem else f"Wrote {file}."
    verdict = f"FAILED: {', '.join(findings.failed)}" if findings.failed else "No fault"
    print(f"\n{verdict}, after {seconds:.0f} s. {stored}", flush=True)
