"""Tells a launcher's restart of a job from a new job."""

import hashlib
import os
import secrets
import socket

_VARIABLE = "_MEGATRON_HOOKS_LAUNCHER"


def new_launcher() -> dict[str, str]:
    """Variables for the ranks that our own launcher starts, the same at each of its restarts."""
    return {_VARIABLE: secrets.token_hex(6)}


def launcher_id() -> str | None:
    """Unique to the process that started this rank, if that is one which may restart it."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return os.environ.get(_VARIABLE)
    import psutil

    # torchrun's own id is often the default, and its restart count differs between nodes.
    agent = psutil.Process(os.getppid())
    since_boot = agent.create_time() - psutil.boot_time()  # a change of the clock leaves this
    described = f"{socket.gethostname()} {agent.pid} {since_boot:.2f}"
    return hashlib.sha256(described.encode()).hexdigest()[:12]
