import os
from unittest.mock import patch

import pytest

from megatron_bridge import InputError, Placement
from megatron_bridge.placement import first_host

BATCH_SCRIPT = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "16"}
SRUN = BATCH_SCRIPT | {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "16",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "gpu[07,12]",
    "SLURM_PROCID": "9",
    "SLURM_LOCALID": "1",
}
TORCHRUN = {
    "RANK": "1",
    "WORLD_SIZE": "2",
    "LOCAL_RANK": "1",
    "MASTER_ADDR": "a",
    "MASTER_PORT": "1",
}


def placement(variables):
    with patch.dict(os.environ, variables, clear=True):
        return Placement.from_environment()


def test_torchrun_wins_over_slurm_and_a_batch_script_is_one_rank():
    assert placement(BATCH_SCRIPT) == Placement()
    assert placement(SRUN) == Placement(
        rank=9, world_size=16, local_rank=1, rendezvous="tcp://gpu07:20112"
    )
    assert placement(SRUN | TORCHRUN) == Placement(rank=1, world_size=2, local_rank=1)
    # With --gpu-bind=none such a task sees every GPU, so the variable decides nothing.
    assert placement(SRUN | {"SLURM_GPUS_PER_TASK": "1"}) == placement(SRUN)
    with pytest.raises(InputError, match="MASTER_ADDR"):
        placement({"RANK": "0", "WORLD_SIZE": "2"})


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a,b[1-2]", "a"), ("n[08-11,3],x", "n08"), ("r[1-2]n[3,5]", "r1n3")],
)
def test_the_first_host_of_a_node_list(nodes, first):
    assert first_host(nodes) == first


def test_a_launcher_of_ones_own_is_not_taken_for_one_machine_and_is_checked():
    assert not Placement(rank=9, world_size=16).on_one_machine
    with pytest.raises(InputError, match="a job of 2 ranks has no rank 2"):
        Placement(rank=2, world_size=2)
