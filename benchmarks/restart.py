"""The time from killing a rank to the end of the next step, for `tiny` on 2 ranks with restarts.

python benchmarks/restart.py
"""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from megatron_bridge import Hook, events

KILLS = 5


class KillsAndTimes(Hook):
    """Kills rank 1 at each job's fourth step. The next job records the time since the kill."""

    _steps: int = 0

    def on_step_end(self, event: events.StepEnd) -> None:
        if event.run.ranks.rank != 1:
            return
        killed, gaps = event.run.directory / "killed", event.run.directory / "gaps"
        self._steps += 1
        if self._steps == 1 and killed.exists():
            with gaps.open("a") as file:
                print(time.time() - float(killed.read_text()), file=file)
            if len(gaps.read_text().split()) == KILLS:
                event.run.request_stop("measured")
        if self._steps == 4:
            killed.write_text(str(time.time()))
            os.kill(os.getpid(), signal.SIGKILL)


def main() -> None:
    train = ["-m", "megatron_bridge", "train", "tiny", "hooks.checkpoint.every=1"]
    train += ["hooks.evaluation=false", f"hooks.timer.type={__file__}:KillsAndTimes"]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--max-restarts={KILLS}"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    for name, arguments in {
        "--nproc 2 --max-restarts": [*train, "--nproc=2", f"--max-restarts={KILLS}"],
        "torchrun --max-restarts": [*torchrun, *train],
    }.items():
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, *arguments, f"run_dir={folder}"]
            subprocess.run(command, check=True, capture_output=True, timeout=600)
            gaps = [float(each) for each in Path(folder, "gaps").read_text().split()]
        print(f"{name:<26}{statistics.median(gaps):5.1f} s ({min(gaps):.1f} to {max(gaps):.1f})")


if __name__ == "__main__":
    main()
