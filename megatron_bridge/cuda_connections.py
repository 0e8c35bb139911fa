"""Sets CUDA_DEVICE_MAX_CONNECTIONS for the parallel layout. CUDA reads it once, at start-up.

With 1, kernels run in launch order, so a tensor- or context-parallel collective starts before the
GEMM that it overlaps with. Blackwell does not need this, and FSDP's streams need more queues.
"""

import logging
import os
import subprocess
import sys

from megatron_bridge.config.sections.parallel import ParallelConfig

VARIABLE = "CUDA_DEVICE_MAX_CONNECTIONS"

_BLACKWELL = 10.0
_log = logging.getLogger(__name__)


def set_cuda_connections(parallel: ParallelConfig, device: str, is_main: bool) -> None:
    """Call it before Megatron is imported, since its optional packages may start CUDA."""
    if device == "cpu":
        return
    given = os.environ.get(VARIABLE)
    if parallel.uses_fsdp:
        if given != "1":
            return
        del os.environ[VARIABLE]
        remedy = f"Unset {VARIABLE}"
        if is_main:
            _log.warning("%s=1 keeps FSDP from overlapping, so it is unset for this run.", VARIABLE)
    elif given is None and parallel.tp * parallel.cp > 1 and not _all_are_blackwell_or_later():
        os.environ[VARIABLE] = "1"
        remedy = f"Set {VARIABLE}=1"
    else:
        return
    if is_main and "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        _log.warning(
            "CUDA started before the trainer, so less communication may overlap. "
            "%s in the job's environment.",
            remedy,
        )


def _all_are_blackwell_or_later() -> bool:
    """Ask nvidia-smi, since torch would start CUDA. False if unknown: 1 is safe on every GPU."""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True)
        return min(map(float, answer.stdout.split())) >= _BLACKWELL
    except (OSError, ValueError, subprocess.SubprocessError):
        return False
