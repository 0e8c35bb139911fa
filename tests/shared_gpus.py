"""Lets local ranks share a GPU, so that one is enough to test every layout on NCCL.

NCCL refuses two ranks on one GPU of one host. With an NCCL_HOSTID each, they pass for separate
hosts, and talk over loopback.
"""

import contextlib
import os
from unittest.mock import patch

import pytest

from megatron_bridge.launch import local

_COUNT = "TESTS_SHARED_GPUS"
_OVER_LOOPBACK = {
    "NCCL_NET": "Socket",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_MNNVL_ENABLE": "0",  # NVLink between hosts
    "NCCL_MAX_NCHANNELS": "1",  # each has sockets and buffers of its own
}
_real_rank = local._rank


@contextlib.contextmanager
def sharing(gpus):
    """For the ranks that this process launches, or a command that it forks."""
    # Not by `patch.dict`, which would also undo what a session's fixture sets meanwhile.
    with pytest.MonkeyPatch.context() as variables:
        variables.setenv(_COUNT, str(gpus))
        with as_inherited():
            yield


def as_inherited():
    if _COUNT not in os.environ:
        return contextlib.nullcontext()
    return patch.object(local, "_rank", _rank)


def _rank(work, placement, environment, *rest):
    if placement.world_size > int(environment[_COUNT]):
        environment = environment | _OVER_LOOPBACK | {"NCCL_HOSTID": f"rank-{placement.rank}"}
    _real_rank(work, placement, environment, *rest)
